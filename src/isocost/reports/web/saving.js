// Saving a page's charts and tables, with no server.

const PLAIN = { renderer: "svg", actions: false, defaultStyle: false };
const SAVED_SCALE = { png: 2, pdf: 4 };

function download(name, content, type) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([content], { type }));
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

function canvasBlob(canvas, type) {
  return new Promise((resolve) => canvas.toBlob(resolve, type, 0.97));
}

// Browsers write no PDF, so this is the smallest one: a page that holds one picture.
async function pdfOf(canvas) {
  const picture = await canvasBlob(canvas, "image/jpeg");
  const [width, height] = [canvas.width, canvas.height].map((n) => (0.75 * n) / SAVED_SCALE.pdf);
  const stream = (keys, blob) => [`<<${keys}/Length ${blob.size}>>\nstream\n`, blob, "\nendstream"];
  const objects = [
    ["<</Type/Catalog/Pages 2 0 R>>"],
    ["<</Type/Pages/Kids[3 0 R]/Count 1>>"],
    [
      `<</Type/Page/Parent 2 0 R/MediaBox[0 0 ${width} ${height}]`,
      "/Resources<</XObject<</Chart 4 0 R>>>>/Contents 5 0 R>>",
    ],
    stream(
      `/Subtype/Image/Width ${canvas.width}/Height ${canvas.height}` +
        "/ColorSpace/DeviceRGB/BitsPerComponent 8/Filter/DCTDecode",
      picture,
    ),
    stream("", new Blob([`${width} 0 0 ${height} 0 0 cm /Chart Do`])),
  ];
  let file = new Blob(["%PDF-1.4\n"]);
  let index = `xref\n0 ${objects.length + 1}\n0000000000 65535 f \n`;
  for (const [position, parts] of objects.entries()) {
    index += `${String(file.size).padStart(10, "0")} 00000 n \n`;
    file = new Blob([file, `${position + 1} 0 obj\n`, ...parts, "\nendobj\n"]);
  }
  const trailer = `trailer\n<</Size ${objects.length + 1}/Root 1 0 R>>\nstartxref\n${file.size}\n`;
  return new Blob([file, index, trailer, "%%EOF\n"]);
}

async function saveChart(name, spec, format) {
  const { view } = await vegaEmbed(document.createElement("div"), spec, PLAIN);
  if (format === "svg") return download(`${name}.svg`, await view.toSVG(), "image/svg+xml");
  const canvas = await view.toCanvas(SAVED_SCALE[format]);
  if (format === "pdf") return download(`${name}.pdf`, await pdfOf(canvas), "application/pdf");
  return download(`${name}.png`, await canvasBlob(canvas, "image/png"), "image/png");
}
