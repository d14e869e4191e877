// Draws each figure from the Vega specifications that it holds, one for each view, and saves
// charts and tables with no server.

function embed(container, spec, options) {
  const plain = { renderer: "svg", actions: false, defaultStyle: false, config: VEGA_CONFIG };
  return vegaEmbed(container, spec, { ...plain, ...options });
}

// In pixels. Two charts fit across A4 or Letter paper.
const PRINTED_WIDTH = 320;
const NEARBY = 300;
const drawn = new Map();

function shownSpec(figure) {
  const specs = JSON.parse(figure.querySelector("script").textContent);
  return specs[figure.querySelector(":checked")?.value ?? 0];
}

const fileName = (figure) =>
  [figure.dataset.chart, figure.querySelector(":checked")?.dataset.view].filter(Boolean).join("-");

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
  const embedding = embed(container, spec, { padding: 2 });
  drawn.set(figure, { embedding, room });
  await embedding;
}

// A page that is redrawn often leaves a figure until the reader scrolls near it.
function isWanted(figure) {
  const { top, bottom } = figure.getBoundingClientRect();
  return (
    !("drawsNearby" in document.body.dataset) || (bottom > -NEARBY && top < innerHeight + NEARBY)
  );
}

// Draws the figures that are new or have changed width, and forgets those that are gone.
export async function drawCharts() {
  for (const figure of drawn.keys()) {
    if (!figure.isConnected) forget(figure);
  }
  const figures = [...document.querySelectorAll("[data-chart]")].filter(isWanted);
  const rooms = figures.map((figure) => figure.querySelector(".plot").clientWidth);
  for (const [index, figure] of figures.entries()) {
    if (drawn.get(figure)?.room !== rooms[index]) await draw(figure, rooms[index]);
  }
}

export function download(name, content, type) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([content], { type }));
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

// Browsers write PDF only by printing, so for a moment the chart is the whole printed page.
function printAlone(name, svg) {
  const sheet = document.body.appendChild(document.createElement("div"));
  const [style, title] = [document.createElement("style"), document.title];
  const [width, height] = ["width", "height"].map((side) => svg.getAttribute(side));
  style.textContent = `@page { size: ${width}px ${height}px; margin: 0; }`;
  sheet.id = "printed";
  sheet.append(style, svg);
  // The title is the name that the browser offers for the file.
  document.title = name;
  const restore = () => {
    sheet.remove();
    document.title = title;
  };
  addEventListener("afterprint", restore, { once: true });
  print();
}

async function saveChart(name, spec, format) {
  const container = document.createElement("div");
  const { view, finalize } = await embed(container, spec);
  if (format === "svg") download(`${name}.svg`, await view.toSVG(), "image/svg+xml");
  if (format === "png")
    (await view.toCanvas(2)).toBlob((png) => download(`${name}.png`, png, "image/png"));
  if (format === "pdf") printAlone(name, container.querySelector("svg"));
  finalize();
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
    saveChart(fileName(figure), shownSpec(figure), format);
  }
});

// A chart that was only shrunk to fit the paper would have text too small to read.
addEventListener("beforeprint", () => {
  if (document.getElementById("printed")) return;
  for (const figure of document.querySelectorAll("[data-chart]")) draw(figure, PRINTED_WIDTH);
});
for (const event of ["afterprint", "resize", "scroll"]) addEventListener(event, drawCharts);
drawCharts();
