// The topology in one round: background load on each directed link, and the clients' paths.

const LOAD_COLOURS = ["#dde2e7", "#f6dfa4", "#f5b45c", "#e8703a", "#b9232f"], PATH_COLOUR = "#1d4fb0", TREE_COLOUR = "#0b7a5e";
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

const treesOf = (picture, way) => picture.trees?.[way] ?? [];
const isRelayed = (picture, way, name) => treesOf(picture, way)[0]?.hops.some(([client]) => client === name);

// A tree's hops, or those between the server and one client.
function branchOf(hops, chosen) {
  if (chosen === null) return hops;
  const hop = hops.find(([client]) => client === chosen);
  return hop ? [hop, ...(hop[1] === null ? [] : branchOf(hops, hop[1]))] : [];
}

// For each link that the chosen clients' data crosses: who sends there, and how many copies in all.
// `only` is the index of the one tree to show, or -1.
function hopsOf(run, picture, way, chosen, only) {
  const hops = new Map();
  const add = (index, name, copies, relayed) => run.network.paths[index].slice(1).forEach((dst, k) => {
    const src = run.network.paths[index][k], key = `${src} ${dst}`;
    if (!hops.has(key)) hops.set(key, { src, dst, names: new Set(), copies: 0 });
    const hop = hops.get(key);
    hop.names.add(name);
    hop.copies += copies;
    hop.relayed ||= relayed;
  });
  run.clients.forEach((name, client) => {
    if ((chosen ?? name) === name && !isRelayed(picture, way, name)) add(picture[way][client], name, 1, false);
  });
  treesOf(picture, way).forEach((tree, k) => {
    for (const [client, parent, path] of only < 0 || k === only ? branchOf(tree.hops, chosen) : []) {
      const ends = [parent ?? "server", client];
      add(path, (way === "s2c" ? ends : ends.reverse()).join(" to "), tree.share, true);
    }
  });
  return hops.values();
}

function mapTitle(trees, what, chosen, only) {
  if (!trees.length) return chosen === null ? `${what} paths` : `${what} path of ${chosen}`;
  const which = only < 0 ? `${trees.length} ${what} ${trees.length > 1 ? "trees" : "tree"}`
    : `${what} tree ${only + 1} of ${trees.length}, with ${Math.round(100 * trees[only].share)}%`;
  return chosen === null ? which : `${which}, as far as ${chosen}`;
}

function drawMap(run, index, way, chosen, tree) {
  const number = run.rounds.number[index], network = run.network, picture = network?.rounds[number];
  if (!picture) return withHeight(...canvas(`${run.name}, round ${number}: the controller gave no view of the network`));
  const what = way === "s2c" ? "download" : "upload", trees = treesOf(picture, way), only = tree < trees.length ? tree : -1;
  const [svg, top] = canvas(`${run.name}, round ${number}: ${mapTitle(trees, what, chosen, only)}`, [
    ...LOAD_COLOURS.map((fill, k) => [`${k ? "" : "background "}${20 * k}–${20 * k + 20}%`, swatch({ fill })]),
    ...(network.links.some((_, link) => !(picture.load[link] >= 0)) ? [["link down", dash(DOWN)]] : []),
    ["paths (wider: more)", dash({ stroke: PATH_COLOUR, "stroke-width": 2.5 })],
    ...(trees.length ? [["relayed", dash({ stroke: TREE_COLOUR, "stroke-width": 2.5 })]] : []),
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
  for (const { src, dst, names, copies, relayed } of hopsOf(run, picture, way, chosen, only)) {
    const at = beside(places.get(src), places.get(dst));
    const colour = relayed ? TREE_COLOUR : PATH_COLOUR, amount = relayed ? `; ${Math.round(100 * copies)}% of one copy` : "";
    const width = size * Math.min(9, (chosen === null && !relayed ? 1.3 : 3) * Math.sqrt(copies));
    const aside = 5.5 * size + width / 2, head = 2.6 * size + width / 2;
    svg.append(shape("g", { class: "hop", "data-hop": `${src}-${dst}` },
      hint(`${between(src, dst)}: ${[...names].join(", ")}${amount}`),
      shape("path", { d: `M${at(0, aside)}L${at(1, aside)}`, stroke: colour, "stroke-width": width }),
      shape("path", { d: `M${at(0.5, aside - head, -head)}L${at(0.5, aside, 1.6 * head)}L${at(0.5, aside + head, -head)}Z`, fill: colour })));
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
