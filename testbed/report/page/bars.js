// Figure 4: a row for each client, with its download, compute and upload along the round's time.

const END = { stroke: INK, "stroke-dasharray": "4 3" }, DEADLINE = { stroke: ALERT, "stroke-width": 1.6 };
const PREDICTION = { stroke: INK, "stroke-width": 1.4 }, LOSS = { fill: ALERT, "font-weight": "bold" };

function spanOf(run, index) {
  const ends_s = (task) => [task.end_s, task.start_s + task.predicted_s];
  return tasksIn(run, index).reduce((most, task) => Math.max(most, ...ends_s(task)), run.rounds.duration_s[index]);
}

function drawBars(run, index, span_s, chosen) {
  const tasks = tasksIn(run, index), duration_s = run.rounds.duration_s[index];
  const deadline_s = run.rounds.at_deadline[index] ? duration_s : run.deadline_s ?? Infinity;
  const key = [
    ...PHASES.map(([, name, fill]) => [name, swatch({ fill })]),
    ["end of the round", upright(END)],
    deadline_s <= span_s && ["deadline", upright(DEADLINE)],
    tasks.some((task) => task.predicted_s && !task.unmeasured) && ["predicted end", upright(PREDICTION)],
    tasks.some((task) => task.unmeasured) && ["predicted, never finished", swatch({ fill: "#fff", stroke: FAINT })],
    tasks.some((task) => task.earlier) && ["from an earlier round", swatch({ fill: FAINT, opacity: 0.35 })],
    tasks.some((task) => task.asynchronous) && ["asynchronous", glyph("★")],
    tasks.some((task) => task.last) && ["ended the round", glyph("◀")],
    tasks.some((task) => task.loss) && ["dropped, refused or failed", glyph("✕", LOSS)],
  ];
  const [svg, top] = canvas(`${run.name}, round ${run.rounds.number[index]}: ${seconds(duration_s)}`, key.filter(Boolean));

  const count = run.clients.length, row = Math.max(2, Math.min(22, 300 / count));
  const bottom = top + row * count, every = Math.ceil(11 / row);
  const names = run.clients.map((name) => (name.length > 14 ? `${name.slice(0, 13)}…` : name));
  const left = 8 + 7 * Math.max(2, ...names.map((name) => name.length));
  const x = (time_s) => left + (Math.max(0, time_s) / (span_s || 1)) * (WIDTH - left - 28);

  const unit = 10 ** Math.floor(Math.log10((span_s || 1) / 6));
  const step_s = [1, 2, 5, 10].map((n) => n * unit).find((step) => span_s / step <= 7);
  for (let time_s = 0; time_s <= span_s; time_s += step_s) {
    svg.append(shape("path", { d: `M${x(time_s)} ${top}V${bottom}`, stroke: "#eaedf0" }),
      words(x(time_s), bottom + 14, +time_s.toPrecision(6), { "text-anchor": "middle", fill: FAINT }));
  }
  const clock = run.simulated ? "simulated s" : "s";
  svg.append(words((left + WIDTH) / 2, bottom + 30, `Time in the round (${clock})`, { "text-anchor": "middle" }));

  names.forEach((name, client) => {
    const y = top + client * row;
    if (run.clients[client] === chosen) svg.append(shape("rect", { y, width: WIDTH, height: row, fill: "#1f293318" }));
    if (client % every === 0) {
      svg.append(words(left - 5, y + row / 2 + 4, name, { "text-anchor": "end", "data-client": run.clients[client] }));
    }
  });
  svg.append(...tasks.map((task) => drawTask(task, x, top + task.client * row, row)));
  if (deadline_s <= span_s) svg.append(shape("path", { class: "deadline", d: `M${x(deadline_s)} ${top - 4}V${bottom}`, ...DEADLINE }));
  svg.append(shape("path", { d: `M${x(duration_s)} ${top - 4}V${bottom}`, ...END }));
  return withHeight(svg, bottom + 34);
}

function drawTask(task, x, top, row) {
  const y = top + 0.15 * row, height = 0.7 * row, size = Math.max(6, Math.min(11, row));
  const group = shape("g", { class: "task", "data-client": task.name }, hint(describeTask(task)));
  let from_s = task.start_s;
  PHASES.forEach(([, , colour], k) => {
    const width = x(from_s + task.times_s[k]) - x(from_s);
    const paint = task.unmeasured ? { fill: "#fff", stroke: colour } : { fill: colour };
    if (width > 0) group.append(shape("rect", { x: x(from_s), y, width, height, opacity: task.earlier ? 0.35 : 1, ...paint }));
    from_s += task.times_s[k];
  });
  const predicted_end_s = task.start_s + task.predicted_s;
  if (task.predicted_s && !task.unmeasured && predicted_end_s > 0) {
    group.append(shape("path", { class: "prediction", d: `M${x(predicted_end_s)} ${y - 1}v${height + 2}`, ...PREDICTION }));
  }
  const marks = [task.last && "◀", task.asynchronous && "★", task.loss && shape("tspan", LOSS, "✕")].filter(Boolean);
  if (marks.length) group.append(shape("text", { x: x(task.end_s) + 3, y: y + 0.35 * (row + size), "font-size": size }, ...marks));
  return group;
}
