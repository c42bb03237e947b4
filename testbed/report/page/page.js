// The controls: they pick a run, a round, a client and a figure.

const byId = (id) => document.getElementById(id);
const sides = [...document.querySelectorAll(".side")];
const unpacked = new Map();

function unpack(select) {
  const index = select.selectedIndex, name = select.value;
  if (!unpacked.has(index)) {
    const bytes = decoded(document.querySelectorAll(".run-data")[index].textContent);
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    unpacked.set(index, new Response(stream).json().then((run) => ({ ...run, name })));
  }
  return unpacked.get(index);
}

const shownRuns = () => Promise.all(sides.map((side) => unpack(side.querySelector(".run"))));

async function redraw() {
  const runs = await shownRuns();
  const wanted = +byId("round").value - 1;
  const indices = runs.map((run) => Math.min(wanted, run.rounds.number.length - 1));
  const span_s = Math.max(...runs.map((run, k) => spanOf(run, indices[k])));
  const chosen = byId("client").selectedIndex > 0 ? byId("client").value : null;
  sides.forEach((side, k) => {
    const run = runs[k], index = indices[k], way = byId("way"), round = `${run.name} round ${run.rounds.number[index]}`;
    const bars = side.querySelector(".bars"), map = side.querySelector(".map");
    bars.replaceChildren(drawBars(run, index, span_s, chosen));
    bars.dataset.name = `client-times ${round}`;
    map.replaceChildren(drawMap(run, index, way.value, chosen, byId("tree").selectedIndex - 1));
    map.dataset.name = `link-loads-and-paths-of-${way.selectedOptions[0].text} ${round} ${chosen ?? ""}`;
    side.querySelector(".ending").textContent = describeEnding(run, index);
    side.querySelector(".tasks").replaceChildren(...tasksIn(run, index).sort((a, b) => b.end_s - a.end_s)
      .map((task) => Object.assign(document.createElement("li"), { textContent: describeTask(task) })));
  });
}

function showRound(number) {
  byId("round").value = byId("round-number").value = number;
  return redraw();
}

// Fit the controls to the runs shown, and go to a round that gives an asynchronous task, if any does.
async function showRuns(keepRound) {
  const runs = await shownRuns(), counts = runs.map((run) => run.rounds.number.length);
  const names = new Set(runs.flatMap((run) => run.clients));
  byId("client").replaceChildren(new Option("all clients"), ...[...names].map((name) => new Option(name, name)));
  const pictures = runs.flatMap((run) => Object.values(run.network?.rounds ?? {}));
  const trees = pictures.reduce((most, one) => Math.max(most, treesOf(one, "s2c").length, treesOf(one, "c2s").length), 0);
  byId("tree").replaceChildren(new Option("all trees"), ...Array.from({ length: trees }, (_, k) => new Option(`tree ${k + 1}`)));
  byId("tree").parentElement.hidden = trees < 2;
  byId("round").max = byId("round-number").max = Math.max(...counts);
  const firstAsynchronous = ({ tasks }) => tasks.round.find((round, i) => round > 0 && tasks.asynchronous[i]) ?? 1;
  const telling = Math.min(...counts, 1 + Math.max(...runs.map(firstAsynchronous)));
  await showRound(keepRound ? byId("round").value : telling);
}

function showPicked() {
  for (const picker of document.querySelectorAll(".picker")) {
    picker.closest("figure").querySelectorAll(".drawing").forEach((one, k) => { one.hidden = k !== picker.selectedIndex; });
  }
}

byId("round").addEventListener("input", (event) => showRound(event.target.value));
byId("round-number").addEventListener("input", (event) => {
  byId("round").value = event.target.value || 1;
  redraw();
});
byId("way").addEventListener("change", redraw);
byId("tree").addEventListener("change", redraw);
byId("client").addEventListener("change", redraw);
sides.forEach((side) => side.querySelector(".run").addEventListener("change", () => showRuns(true)));
document.addEventListener("change", showPicked);
// After Back, a browser may put earlier choices into the controls and send no event.
addEventListener("pageshow", () => setTimeout(showPicked));
document.addEventListener("click", ({ target }) => {
  const client = target.closest("[data-client]")?.dataset.client;
  if (client !== undefined) {
    if (byId("client").selectedIndex > 0 && byId("client").value === client) byId("client").selectedIndex = 0;
    else byId("client").value = client;
    redraw();
  } else if (target.dataset.save) {
    saveFigure(target.closest("figure").querySelector(".drawing:not([hidden])"), target.dataset.save);
  } else if (target.dataset.latex) {
    saveTable(target.dataset);
  }
});
showRuns(false);
