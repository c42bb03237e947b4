// Building SVG. Names from a run's files only ever become text nodes.

const INK = "#1f2933", FAINT = "#616e7c", ALERT = "#b9232f";
// At a column of 3.4 inches, this width makes the text 7 points high.
const WIDTH = 380, COLUMN_IN = 3.4, LINE = 15, LETTER = 6.4;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) {
    node.setAttribute(name, typeof value === "number" ? +value.toFixed(2) : value);
  }
  node.append(...children);
  return node;
}

const words = (x, y, text, more = {}) => shape("text", { x, y, ...more }, text);
const hint = (text) => shape("title", {}, text);
const seconds = (value) => `${+value.toPrecision(3)} s`;

// A drawing that starts with its title and its key, each wrapped to the width. An entry of the key
// is a label and a function that draws its sign around a point. Returns it and the top of the rest.
function canvas(title, key = []) {
  const style = { "font-family": "DejaVu Sans, Verdana, sans-serif", "font-size": 11, fill: INK };
  const svg = shape("svg", { role: "img", "aria-label": title, ...style });
  let x = WIDTH, y = -3;
  for (const line of title.match(/.{1,56}(\s|$)|.{56}/g)) svg.append(words(0, (y += LINE), line));
  y += 3;
  for (const [label, sign] of key) {
    const width = 32 + LETTER * label.length;
    if (x + width > WIDTH + 14) [x, y] = [0, y + LINE];
    svg.append(shape("g", { class: "key" }, sign(x + 7, y - 4), words(x + 18, y, label)));
    x += width;
  }
  return [svg, y + 12];
}

function withHeight(svg, height) {
  svg.setAttribute("viewBox", `0 0 ${WIDTH} ${Math.ceil(height)}`);
  return svg;
}

const swatch = (paint) => (x, y) => shape("rect", { x: x - 6, y: y - 4, width: 12, height: 8, ...paint });
const dot = (paint) => (cx, cy) => shape("circle", { cx, cy, r: 5, ...paint });
const dash = (paint) => (x, y) => shape("path", { d: `M${x - 7} ${y}h14`, ...paint });
const upright = (paint) => (x, y) => shape("path", { d: `M${x} ${y - 6}v12`, ...paint });
const glyph = (text, paint) => (x, y) => words(x, y + 4, text, { "text-anchor": "middle", ...paint });
