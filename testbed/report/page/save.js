// Saving figures and tables, under names that say what they show.

const decoded = (base64) => Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
const fileName = (name) => `${document.body.dataset.folder} ${name}`.match(/[\p{L}\p{N}_.=]+/gu).join("-");

function download(content, type, name) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([content], { type }));
  link.download = name;
  link.click();
  URL.revokeObjectURL(link.href);
}

function saveFigure(drawing, format) {
  const name = fileName(drawing.dataset.name), svg = drawing.querySelector("svg").cloneNode(true);
  const { width, height } = svg.viewBox.baseVal, size = [`${COLUMN_IN}in`, `${(COLUMN_IN * height / width).toFixed(3)}in`];
  svg.setAttribute("width", size[0]);
  svg.setAttribute("height", size[1]);
  if (format === "svg") download(new XMLSerializer().serializeToString(svg), "image/svg+xml", `${name}.svg`);
  else if (drawing.dataset.pdf) download(decoded(drawing.dataset.pdf), "application/pdf", `${name}.pdf`);
  else printAlone(svg, size, name);
}

// A figure that the page draws has no PDF made beforehand, so the browser prints it on a page of its size.
function printAlone(svg, [width, height], name) {
  const printed = document.getElementById("printed"), style = document.createElement("style"), title = document.title;
  style.textContent = `@page { size: ${width} calc(${height} + 2px); margin: 0; }`;
  printed.replaceChildren(style, svg);
  document.title = name;
  addEventListener("afterprint", () => {
    printed.replaceChildren();
    document.title = title;
  }, { once: true });
  print();
}

function saveTable({ name, latex }) {
  download(decoded(latex), "application/x-tex", `${fileName(name)}.tex`);
}
