// A round's tasks, and the account of it in words.

const PHASES = [["s2c_s", "download", "#2f6fd0"], ["compute_s", "compute", "#e0912b"], ["c2s_s", "upload", "#1a9a84"]];
const LOSSES = { dropped: "update dropped", refused: "update refused", failed: "task failed" };

// A task, with times from the start of the round of that index.
function taskOf(run, i, index) {
  const { tasks, rounds, tick_s } = run, given = tasks.round[i];
  const wait_s = tasks.delay_s[i] * tick_s, times_s = PHASES.map(([key]) => tasks[key][i] * tick_s);
  const start_s = rounds.began_s[given] - rounds.began_s[index] + wait_s;
  return {
    client: tasks.client[i], name: run.clients[tasks.client[i]], round: rounds.number[given], earlier: given < index,
    wait_s, start_s, times_s, end_s: times_s.reduce((sum, time_s) => sum + time_s, start_s),
    predicted_s: tasks.predicted_s[i] * tick_s, asynchronous: tasks.asynchronous[i],
    unmeasured: tasks.unmeasured[i], loss: LOSSES[run.outcomes[tasks.outcome[i]]],
    last: i === rounds.last[index] && !rounds.overdue[index].length && !rounds.at_deadline[index],
  };
}

// The tasks that run during a round.
function tasksIn(run, index) {
  const found = [];
  for (let i = 0; i < run.tasks.round.length; i++) {
    const age = index - run.tasks.round[i];
    if (age < 0) continue;
    const task = taskOf(run, i, index);
    if (age === 0 || task.last || task.end_s > (task.asynchronous ? 3 : 10) * run.tick_s) found.push(task);
  }
  return found;
}

function describeTimes(task) {
  const times = PHASES.map(([, name], k) => `${name} ${seconds(task.times_s[k])}`).join(", ");
  const basis = task.unmeasured ? " (never finished: these are its predicted times)"
    : task.predicted_s ? ` (predicted: ${seconds(task.predicted_s)} in all)` : "";
  return `wait ${seconds(task.wait_s)}, ${times}${basis}`;
}

function describeTask(task) {
  const mode = task.asynchronous ? "asynchronous" : "synchronous";
  return `${task.name}, ${mode}, given in round ${task.round}: ${describeTimes(task)}${task.loss ? `; ${task.loss}` : ""}`;
}

// The links of a task's two paths, with their background load in the round that gave it.
function describePaths(run, task) {
  const network = run.network, picture = network?.rounds[task.round];
  if (!picture) return "";
  return [["s2c", "download"], ["c2s", "upload"]].map(([way, what]) => {
    if (isRelayed(picture, way, task.name)) return ` Its ${what} was relayed.`;
    const path = network.paths[picture[way][task.client]];
    const hops = path.slice(1).map((dst, k) => {
      const percent = picture.load[network.links.findIndex((link) => link[0] === path[k] && link[1] === dst)] ?? -1;
      return `${linkName(network, path[k], dst)} ${percent < 0 ? "down" : `at ${percent}%`}`;
    });
    return hops.length ? ` Background load on its ${what} path: ${hops.join(", ")}.` : "";
  }).join("");
}

function describeEnding(run, index) {
  const { number, duration_s, last, overdue, at_deadline } = run.rounds;
  const round = `Round ${number[index]} of ${run.name}`, after = `after ${seconds(duration_s[index])}`;
  const late = overdue[index].map((i) => taskOf(run, i, index)).sort((a, b) => b.end_s - a.end_s);
  const task = late[0] ?? (last[index] < 0 ? null : taskOf(run, last[index], index));
  let text = `${round} ended ${at_deadline[index] ? "at its deadline, " : ""}${after}`;
  if (late.length) text += `, still waiting for ${late.map((one) => one.name).join(", ")}. ${task.name}`;
  else if (task?.last) text = `${round} was ended by ${task.name} ${after}`;
  else if (task) text += `. The last to arrive was ${task.name}`;
  if (task?.earlier) text += `, with its task of round ${task.round}`;
  text += task ? `: ${describeTimes(task)}.${describePaths(run, task)}` : ".";
  const lost = tasksIn(run, index).filter((one) => one.loss && !one.earlier);
  return text + Object.values(LOSSES).map((loss) => {
    const names = lost.filter((one) => one.loss === loss).map((one) => one.name);
    return names.length ? ` ${loss[0].toUpperCase()}${loss.slice(1)}: ${names.join(", ")}.` : "";
  }).join("");
}
