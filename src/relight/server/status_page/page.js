// Whatever comes from the server or the user enters the page as a text node, and never as markup.

const POLL_MS = 1000;
const POLL_TIMEOUT_MS = 10_000;
const CHART_SECONDS = 120;
const BASE = location.pathname.replace(/\/?$/, "/"); // A proxy may show the routes under a prefix.

const byId = (id) => document.getElementById(id);
const count = (value) => Math.round(value).toLocaleString("en");

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  made.append(...children);
  return made;
}

// Requests

let apiKey = "";

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Call a route with the key, and throw the server's own message if it refuses. */
async function call(route, settings = { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) }) {
  // A header holds bytes, and the server compares them with the key's UTF-8.
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(apiKey));
  const headers = { "content-type": "application/json", ...(apiKey && { authorization: `Bearer ${keyBytes}` }) };
  const response = await fetch(location.origin + BASE + route, { headers, cache: "no-store", ...settings });
  if (!response.ok) {
    const body = await response.json().catch(() => ({}));
    throw new Refusal(response.status, body.error?.message ?? `The server answered ${response.status}.`);
  }
  return response;
}

const read = async (route) => (await call(route)).json();

/** Show the form, and wait until a key has been entered. */
function askForKey() {
  showState("locked", "warn", apiKey && "The server refused that key.");
  byId("main").hidden = true;
  byId("key-form").hidden = false;
  byId("key").focus();
  return new Promise((resolve) => {
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      apiKey = byId("key").value.trim();
      byId("key-form").reset();
      byId("key-form").hidden = true;
      resolve();
    };
  });
}

// Status

let points = []; // one for each poll of the last CHART_SECONDS

async function poll() {
  for (;;) {
    try {
      if (!points.length) await showModel();
      const status = await read("status");
      byId("main").hidden = false;
      byId("main").className = "";
      showStatus(status);
      await call("health");
      showState(...(status.ready ? ["serving", "good"] : ["recovering", "warn"]));
    } catch (error) {
      if (error.status === 401) {
        await askForKey();
        continue;
      }
      showTrouble(error);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

function showState(name, className, problem = "") {
  if (byId("state").textContent !== name) byId("state").textContent = name;
  if (byId("problem").textContent !== problem) byId("problem").textContent = problem;
  byId("state").className = className;
  byId("problem").hidden = !problem;
}

function showTrouble(error) {
  if (error instanceof Refusal) {
    showState("unavailable", "bad", error.message);
    return;
  }
  showState("unreachable", "bad", "The server does not answer. The page keeps trying.");
  byId("main").className = "stale";
  points = []; // The next server to answer has counts of its own.
}

async function showModel() {
  const [model] = (await read("v1/models")).data;
  const { version } = await read("version");
  byId("model").textContent = `${model.id} · ${count(model.max_model_len)} tokens of context · version ${version}`;
}

function showStatus(status) {
  const now = performance.now() / 1000;
  const point = { ...status, time: now };
  const last = points.at(-1);
  if (last) {
    const rate = (name) => Math.max(point[name] - last[name], 0) / (now - last.time);
    point.outputRate = rate("generation_tokens");
    point.lostEngine = point.restarts > last.restarts;
    byId("output-rate").textContent = count(point.outputRate);
    byId("prompt-rate").textContent = count(rate("prompt_tokens"));
  }
  points = [...points.filter((each) => now - each.time < CHART_SECONDS), point];
  for (const name of ["running", "waiting", "preemptions"]) byId(name).textContent = count(status[name]);
  drawCharts();
  showCache(status.kv);
  showProcesses(status.processes);
  showRecoveries(status);
}

function drawCharts() {
  drawChart(byId("throughput-chart"), { first: "outputRate" });
  drawChart(byId("queue-chart"), { second: "waiting", first: "running" });
}

/** Draw a line for each of `fields`, which are keyed by their colour's class, and mark where engines were lost. */
function drawChart(svg, fields) {
  const { width, height } = svg.getBoundingClientRect();
  const [top, bottom] = [18, height - 18];
  const highest = Math.max(1, ...points.flatMap((point) => Object.values(fields).map((field) => point[field] ?? 0)));
  const power = 10 ** Math.floor(Math.log10(highest));
  const limit = Math.ceil(highest / power) * power;
  const x = (point) => (width - 1) * (1 - (points.at(-1).time - point.time) / CHART_SECONDS);
  const y = (value) => bottom - ((bottom - top) * value) / limit;
  const line = ([className, field]) => {
    const known = points.filter((point) => field in point);
    return shape("polyline", { class: className, points: known.map((point) => [x(point), y(point[field])]).join(" ") });
  };
  const mark = (point) => shape("line", { class: "recovery", x1: x(point), x2: x(point), y1: top, y2: bottom });
  svg.replaceChildren(
    ...[top, bottom].map((level) => shape("line", { x1: 0, x2: width, y1: level, y2: level })),
    shape("text", { x: 0, y: top - 5 }, count(limit)),
    shape("text", { x: 0, y: height - 3 }, `${CHART_SECONDS / 60} min ago`),
    shape("text", { x: width, y: height - 3, "text-anchor": "end" }, "now"),
    ...points.filter((point) => point.lostEngine).map(mark),
    ...Object.entries(fields).map(line),
  );
}

/** Fill a table's body, unless it would stay the same, so that a selection survives. Cells take their heads' classes. */
function fillTable(id, rows) {
  const heads = byId(id).parentElement.tHead.rows[0].cells;
  const body = element("tbody", "");
  body.id = id;
  for (const cells of rows) {
    body.append(element("tr", "", ...cells.map((cell, index) => element("td", heads[index].className, cell))));
  }
  if (!body.isEqualNode(byId(id))) byId(id).replaceWith(body);
}

function showCache(kv) {
  const part = (className, tokens) => {
    const made = element("span", className);
    made.style.width = `${(100 * tokens) / kv.total_tokens}%`;
    return made;
  };
  const row = (group) => [
    group.name.replaceAll("_", " "),
    element("div", "bar", part("first", group.held_tokens), part("faint", group.idle_tokens)),
    count(group.held_tokens),
    count(group.idle_tokens),
  ];
  fillTable("groups", kv.groups.map(row));
  const note =
    `The groups share room for ${count(kv.total_tokens)} tokens. Idle blocks stay for later requests until the room ` +
    `is needed.${kv.host_tokens ? ` The host tier has ${count(kv.host_tokens)} more.` : ""}`;
  byId("cache-note").textContent = kv.total_tokens ? note : "This model has no KV cache.";
}

function showProcesses(processes) {
  const state = (child) => (child.ready ? element("span", "good", "ready") : element("span", "warn", "starting"));
  const row = (child) => [child.role, child.replica, child.rank, child.host, child.pid, state(child)];
  fillTable("processes", processes.map(row));
}

function showRecoveries({ recoveries, restarts, recomputed_tokens: recomputed, quarantined }) {
  const row = (recovery) => [
    new Date(1000 * recovery.ended).toLocaleString(),
    recovery.cause,
    recovery.seconds.toFixed(2),
    count(recovery.kept_tokens),
  ];
  fillTable("recoveries", recoveries.map(row).reverse());
  byId("recovery-table").hidden = !recoveries.length;
  byId("recovery-note").textContent = restarts
    ? `Engines lost: ${count(restarts)}. Tokens computed again: ${count(recomputed)}. ` +
      `Requests that failed for crashing engines: ${count(quarantined)}.`
    : "No engine has been lost.";
}

// Chat

let conversation = [];
let replying = null; // the AbortController of the reply under way

/** Yield the JSON of each event in a stream, and throw if the stream fails or breaks off. */
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const events = (unread + piece.value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The reply broke off.");
}

/** Add to the messages, and follow them if the reader is at their end. */
function appendTo(parent, ...children) {
  const box = byId("messages");
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  parent.append(...children);
  if (isAtEnd) box.scrollTop = box.scrollHeight;
}

function setReplying(controller) {
  replying = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

async function send(content) {
  const turns = conversation; // Clear starts another, which this reply must not join.
  const question = { role: "user", content };
  const [reasoning, answer, note] = ["reasoning", "assistant", "note"].map((className) => element("p", className));
  byId("messages").append(element("p", "user", content), reasoning, answer, note);
  byId("messages").scrollTop = byId("messages").scrollHeight;
  setReplying(new AbortController());
  try {
    const body = JSON.stringify({ messages: [...turns, question], stream: true });
    const response = await call("v1/chat/completions", { method: "POST", body, signal: replying.signal });
    for await (const chunk of chunksOf(response)) {
      const [{ delta = {}, finish_reason: reason } = {}] = chunk.choices;
      if (delta.reasoning) appendTo(reasoning, delta.reasoning);
      if (delta.content) appendTo(answer, delta.content);
      if (reason === "length") appendTo(note, "The reply reached its length limit.");
    }
  } catch (error) {
    const wasStopped = error.name === "AbortError";
    appendTo(note, wasStopped ? "Stopped." : element("span", "bad", error.message));
  }
  if (answer.textContent) turns.push(question, { role: "assistant", content: answer.textContent });
  setReplying(null);
}

byId("chat-form").onsubmit = (event) => {
  event.preventDefault();
  const content = byId("prompt").value;
  if (replying || !content.trim()) return;
  byId("prompt").value = "";
  send(content);
};
byId("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("chat-form").requestSubmit();
  }
};
byId("stop").onclick = () => replying?.abort();
byId("clear").onclick = () => {
  replying?.abort();
  conversation = [];
  byId("messages").replaceChildren();
};
onresize = () => points.length && drawCharts();

poll();
