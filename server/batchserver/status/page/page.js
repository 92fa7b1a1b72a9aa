// Draws the status page from /status.json, which it polls once a second.
// Text from the server is only ever used as textContent or as an attribute's value, never as markup.

const HISTORY_SECONDS = 300;
const byId = (id) => document.getElementById(id);
const show = (id, text) => { byId(id).textContent = text; };
const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));
const whole = (value) => Math.round(value).toLocaleString("en");
const number = (value) => (value >= 100 || value === 0 ? whole(value) : value.toFixed(1));
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const datasets = new Map();

function bytes(value) {
  const power = Math.min(4, Math.max(0, Math.floor(Math.log10(value || 1) / 3)));
  return `${number(value / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([s]) => seconds >= 2 * s) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function get(path) {
  // Leave out any user name and password in the page's own URL, because fetch refuses them.
  return fetch(new URL(path, location.origin + location.pathname), { signal: AbortSignal.timeout(10000) });
}

// Rebuild a list only if its items have changed, because rebuilding clears the user's text selection.
function fill(id, items, build) {
  const parent = byId(id), key = JSON.stringify(items);
  if (parent.shown !== key) parent.replaceChildren(...items.map(build));
  parent.shown = key;
}

function showFigures({ rates, stages, requests, ...status }) {
  const busy = Math.min(1, (stages.sample + stages.collate) / (status.ready_workers || 1));
  const restarts = status.restarts ? `, ${counted(status.restarts, "restart")}` : "";
  const waiting = requests.waiting ? `, ${whole(requests.waiting)} waiting` : "";
  show("samples", number(rates.samples));
  show("batches", `${number(rates.batches)} batches per second`);
  show("bytes", `${bytes(rates.bytes)}/s`);
  show("batch-bytes", rates.batches ? `${bytes(rates.bytes / rates.batches)} a batch` : "");
  show("busy", `${whole(busy * 100)}%`);
  show("workers", `${status.ready_workers} of ${status.workers} ready, using ${status.cores.toFixed(1)} cores${restarts}`);
  show("requests", whole(requests.admitted + requests.waiting));
  show("memory", `${bytes(requests.admitted_bytes)} of ${bytes(requests.budget_bytes)}${waiting}`);
}

function showChart(history) {
  const highest = Math.max(1, ...history), step = 10 ** Math.floor(Math.log10(highest));
  const top = Math.ceil(highest / step) * step, first = HISTORY_SECONDS + 1 - history.length;
  const points = history.map((rate, i) => `${first + i} ${100 - (100 * rate) / top}`).join("L");
  show("chart-top", whole(top));
  byId("line").setAttribute("d", points && `M${points}`);
  byId("area").setAttribute("d", points && `M${first} 100L${points}V100Z`);
}

function showBottleneck({ bottleneck, stages, rates }) {
  show("bottleneck", bottleneck.name);
  show("advice", bottleneck.advice);
  const times = rates.batches ? Object.entries(stages).map(([name, s]) => [name, s / rates.batches]) : [];
  const total = times.reduce((sum, [, seconds]) => sum + seconds, 0);
  const coloured = (node, stage) => (node.style.setProperty("--colour", `var(--${stage})`), node);
  fill("stage-bar", times, ([stage, seconds]) => {
    const part = coloured(element("span"), stage);
    part.style.width = `${(100 * seconds) / total}%`;
    return part;
  });
  fill("stages", times, ([stage, seconds]) => coloured(element("li", `${stage} ${number(seconds * 1000)} ms`), stage));
}

function showProgress({ phase, progress }) {
  byId("starting").hidden = phase !== "starting" && phase !== "restarting";
  show("task", progress.task);
  show("parts", progress.total ? `${whole(progress.done)} of ${counted(progress.total, "part")}` : "");
  if (progress.total) byId("progress").value = progress.done / progress.total;
  else byId("progress").removeAttribute("value");
}

function showClients({ clients, client_count: count }) {
  const part = count > clients.length ? `, the first ${clients.length} listed` : "";
  show("ranks-title", `${counted(count, "rank")} served in the last minute${part}`);
  clients.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  const rows = clients.map((c) => [
    c.name, c.dataset, whole(c.epoch), whole(c.offset), number(c.rate), whole(c.samples),
    c.idle < 2 ? "now" : `${duration(c.idle)} ago`,
  ]);
  fill("clients", rows, (texts) => {
    const row = element("tr");
    row.append(...texts.map((text) => element("td", text)));
    return row;
  });
}

function showTrouble({ crashes, bad_records: bad }) {
  const lines = [...crashes, ...bad.map(([dataset, name, reason]) => `${dataset}: ${name} is bad: ${reason}`)];
  byId("trouble").hidden = !lines.length;
  fill("troubles", lines, (line) => element("li", line, "warning"));
}

function showDataWarnings({ doubts }) {
  byId("data-warnings").hidden = !doubts.length;
  fill("doubts", doubts.map(({ dataset, text }) => `${dataset}: ${text}`), (line) => element("li", line, "warning"));
}

function figure({ name, pictures, caption, details, warnings }) {
  const node = element("figure"), row = element("div", "", "pictures"), words = element("figcaption");
  row.append(...pictures.map(([label, src]) => Object.assign(element("img"), { src, alt: label, title: label })));
  words.append(...warnings.map((warning) => element("p", warning, "warning")));
  if (caption !== null) words.append(element("p", caption || "(empty)", caption ? "caption" : "faint"));
  words.append(element("p", name, caption ? "name faint" : "name"), ...details.map((text) => element("p", text, "faint")));
  for (const line of words.children) Object.assign(line, { title: line.textContent, dir: "auto" });
  node.append(...(pictures.length ? [row] : []), words);
  return node;
}

async function loadSheet(name, section, step) {
  const [button, note, grid] = ["button", ".note", ".sheet"].map((part) => section.querySelector(part));
  button.disabled = true;
  let sheet;
  while (!sheet) {
    sheet = await get(`sheet.json?${new URLSearchParams({ dataset: name, step })}`)
      .then((answer) => (answer.status === 200 ? answer.json() : null))
      .catch(() => null);
    if (!sheet) await pause(0.5);
  }
  const cells = sheet.cells ?? [];
  const labels = [...new Set(cells.flatMap((cell) => cell.pictures.map(([label]) => label)))];
  note.className = `note ${sheet.error ? "warning" : "faint"}`;
  note.textContent = sheet.error ?? (
    `Step ${whole(sheet.step)} of ${whole(sheet.steps)} in epoch 0, with seed 0 and batch size ${sheet.batch_size}.` +
    (labels.length ? ` Shown: ${labels.join(" | ")}` : "")
  );
  grid.style.setProperty("--cell", `${[280, 180, 290, 400][Math.min(3, labels.length)]}px`);
  grid.replaceChildren(...cells.map(figure));
  button.onclick = () => loadSheet(name, section, (step + 1) % (sheet.steps ?? Infinity));
  button.disabled = false;
}

function showDataset({ name, pipeline, rate, samples, cache_hits: hits, bad_records: bad }) {
  if (!datasets.has(name)) {
    const section = byId("dataset").content.firstElementChild.cloneNode(true);
    section.dataset.name = section.querySelector("h3").textContent = name;
    section.querySelector(".note").textContent = "Waiting for a worker to build a batch…";
    datasets.set(name, byId("datasets").appendChild(section));
    loadSheet(name, section, 0);
  }
  const facts = [`${number(rate)} samples/s`, `${whole(samples)} sent`];
  if (hits) facts.push(`${whole((100 * hits) / samples)}% from the cache`);
  if (bad) facts.push(`${whole(bad)} replaced`);
  datasets.get(name).querySelector(".pill").textContent = pipeline;
  datasets.get(name).querySelector(".totals").textContent = facts.join(" · ");
}

function showPhase(phase) {
  byId("phase").dataset.phase = byId("phase").textContent = phase;
  document.querySelector("main").classList.toggle("stale", phase === "unreachable");
}

let uptime = 0;
for (;;) {
  const status = await get("status.json").then((answer) => answer.json()).catch(() => null);
  showPhase(status?.phase ?? "unreachable");
  if (status) {
    // A server that has been restarted may have other datasets.
    if (status.uptime < uptime) location.reload();
    uptime = status.uptime;
    document.title = `${status.host} · batchserver`;
    show("identity", `${status.host} · ${status.address} · up ${duration(uptime)}`);
    for (const part of [showProgress, showFigures, showBottleneck, showClients, showTrouble, showDataWarnings]) part(status);
    showChart(status.history);
    status.datasets.forEach(showDataset);
  }
  await pause(1);
}
