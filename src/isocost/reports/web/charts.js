// Draws each figure from the Vega specifications that it holds, one for each view.

const drawn = new Map();

function shownSpec(figure) {
  const specs = JSON.parse(figure.querySelector("script").textContent);
  return specs[figure.querySelector(":checked")?.value ?? 0];
}

function forget(figure) {
  drawn.get(figure)?.embedding.then((embedded) => embedded.finalize());
  drawn.delete(figure);
}

async function draw(figure, room = figure.querySelector(".plot").clientWidth) {
  // The figure's heading stands in for the title that a saved chart carries.
  const { title, ...spec } = shownSpec(figure);
  spec.signals.find((signal) => signal.name === "room").value = room;
  forget(figure);
  const container = figure.querySelector(".plot");
  const embedding = vegaEmbed(container, spec, { ...PLAIN, padding: 2 });
  drawn.set(figure, { embedding, room });
  await embedding;
}

// Draws the figures that are new or have changed width, and forgets those that are gone.
async function drawCharts() {
  for (const figure of drawn.keys()) {
    if (!figure.isConnected) forget(figure);
  }
  const figures = [...document.querySelectorAll("[data-chart]")];
  const rooms = figures.map((figure) => figure.querySelector(".plot").clientWidth);
  for (const [index, figure] of figures.entries()) {
    if (drawn.get(figure)?.room !== rooms[index]) await draw(figure, rooms[index]);
  }
}

document.addEventListener("change", ({ target }) => {
  const figure = target.closest("[data-chart]");
  if (figure) draw(figure);
});

document.addEventListener("click", ({ target }) => {
  const { format, csv, name } = target.dataset;
  // The byte order mark tells spreadsheets that the text is UTF-8.
  if (csv !== undefined) download(`${name}.csv`, `\ufeff${csv}`, "text/csv");
  if (format) {
    const figure = target.closest("[data-chart]");
    saveChart(figure.dataset.chart, shownSpec(figure), format);
  }
});

addEventListener("resize", drawCharts);
drawCharts();
