// The topology in one round: background load on each directed link, and the clients' paths.

const LOAD_COLOURS = ["#dde2e7", "#f6dfa4", "#f5b45c", "#e8703a", "#b9232f"], PATH_COLOUR = "#1d4fb0";
const SERVER = { fill: INK }, CLIENT = { fill: "#dbe7fb", stroke: PATH_COLOUR }, TRANSIT = { fill: "#fff", stroke: FAINT };
const DOWN = { stroke: FAINT, "stroke-dasharray": "2 3" };
const loadColour = (percent) => LOAD_COLOURS[Math.min(4, Math.floor(percent / 20))];

// A switch goes by its datapath id, as on the map. A label that is only another numbering, such as
// TopoHub's R0 for switch 1, would contradict that.
function switchName(network, id) {
  const { label } = network.switches.find((one) => one.id === id);
  return /^[a-z]?\d+$/i.test(label) ? `${id}` : `${id} (${label})`;
}

const linkName = (network, src, dst) => `${switchName(network, src)} → ${switchName(network, dst)}`;

// Each switch's place, stretched to fill the frame.
function placeSwitches(switches, top, bottom) {
  const scale = (axis, from, to) => {
    const values = switches.map((one) => one.pos[axis]);
    const least = Math.min(...values), range = Math.max(...values) - least;
    return (pos) => from + (range ? (pos[axis] - least) / range : 0.5) * (to - from);
  };
  const x = scale(0, 28, WIDTH - 28), y = scale(1, bottom, top);
  return new Map(switches.map((one) => [one.id, [x(one.pos), y(one.pos)]]));
}

// Points beside the line between two places: `share` of the way along, `aside` to its right.
function beside([x1, y1], [x2, y2]) {
  const length = Math.hypot(x2 - x1, y2 - y1) || 1, dx = (x2 - x1) / length, dy = (y2 - y1) / length;
  return (share, aside, ahead = 0) => {
    const along = share * length + ahead;
    return `${(x1 + along * dx - aside * dy).toFixed(1)} ${(y1 + along * dy + aside * dx).toFixed(1)}`;
  };
}

// For each hop that the chosen clients' paths take, the names of those clients.
function hopsOf(run, picture, way, chosen) {
  const hops = new Map();
  run.clients.forEach((name, client) => {
    if (chosen !== null && name !== chosen) return;
    const path = run.network.paths[picture[way][client]];
    for (let k = 1; k < path.length; k++) {
      const key = `${path[k - 1]} ${path[k]}`;
      if (!hops.has(key)) hops.set(key, { src: path[k - 1], dst: path[k], names: [] });
      hops.get(key).names.push(name);
    }
  });
  return hops.values();
}

function drawMap(run, index, way, chosen) {
  const number = run.rounds.number[index], network = run.network, picture = network?.rounds[number];
  if (!picture) return withHeight(...canvas(`${run.name}, round ${number}: the controller gave no view of the network`));
  const what = way === "s2c" ? "download" : "upload";
  const [svg, top] = canvas(`${run.name}, round ${number}: ${chosen === null ? `${what} paths` : `${what} path of ${chosen}`}`, [
    ...LOAD_COLOURS.map((fill, k) => [`${k ? "" : "background "}${20 * k}–${20 * k + 20}%`, swatch({ fill })]),
    ...(network.links.some((_, link) => !(picture.load[link] >= 0)) ? [["link down", dash(DOWN)]] : []),
    ["paths (wider: more)", dash({ stroke: PATH_COLOUR, "stroke-width": 2.5 })],
    ["server's switch", dot(SERVER)], ["clients' switch", dot(CLIENT)], ["other switch", dot(TRANSIT)],
  ]);

  const places = placeSwitches(network.switches, top + 16, top + 286), size = Math.min(0.9, 4.4 / Math.sqrt(places.size));
  const between = (src, dst) => linkName(network, src, dst);
  network.links.forEach(([src, dst], link) => {
    const at = beside(places.get(src), places.get(dst)), percent = picture.load[link] ?? -1;
    const paint = percent < 0 ? DOWN : { stroke: loadColour(percent), "stroke-width": 3.6 * size };
    svg.append(shape("path", { class: "link", d: `M${at(0, 2 * size)}L${at(1, 2 * size)}`, ...paint },
      hint(`${between(src, dst)}: ${percent < 0 ? "down" : `${percent}% background`}`)));
  });
  for (const { src, dst, names } of hopsOf(run, picture, way, chosen)) {
    const at = beside(places.get(src), places.get(dst));
    const width = size * (chosen === null ? Math.min(9, 1.3 * Math.sqrt(names.length)) : 3);
    const aside = 5.5 * size + width / 2, head = 2.6 * size + width / 2;
    svg.append(shape("g", { class: "hop", "data-hop": `${src}-${dst}` },
      hint(`${between(src, dst)}: ${names.join(", ")}`),
      shape("path", { d: `M${at(0, aside)}L${at(1, aside)}`, stroke: PATH_COLOUR, "stroke-width": width }),
      shape("path", { d: `M${at(0.5, aside - head, -head)}L${at(0.5, aside, 1.6 * head)}L${at(0.5, aside + head, -head)}Z`, fill: PATH_COLOUR })));
  }

  const guests = new Map(network.switches.map((one) => [one.id, []]));
  run.clients.forEach((name, client) => guests.get(network.paths[picture.c2s[client]][0])?.push(name));
  for (const [id, [cx, cy]] of places) {
    const names = guests.get(id), isServer = id === network.server;
    const paint = isServer ? SERVER : names.length ? CLIENT : TRANSIT;
    const hosts = [...(isServer ? ["server"] : []), ...names].join(", ") || "no host";
    const node = shape("g", { class: "switch", ...(names.length ? { "data-client": names[0] } : {}) },
      hint(`Switch ${switchName(network, id)}: ${hosts}`),
      shape("circle", { cx, cy, r: isServer ? Math.max(6, 12 * size) : 11 * size, ...paint, "stroke-width": names.includes(chosen) ? 3 : size }));
    if (size > 0.6) {
      node.append(words(cx, cy + 4.2 * size, id, { "text-anchor": "middle", "font-size": 12 * size, fill: isServer ? "#fff" : INK }));
    }
    svg.append(node);
  }
  return withHeight(svg, top + 304);
}
