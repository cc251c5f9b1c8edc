"use strict";
// Text enters the page only as text nodes. URLs are relative, so a proxy may put it under a path.

const POLL_MILLISECONDS = 1000;
const HISTORY_POINTS = 60;
const PAGE_BYTES = 4096;

const byId = (id) => document.getElementById(id);
const show = (id, text) => { byId(id).textContent = text; };
const percent = (part) => `${(100 * part).toFixed(1)}%`;

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

function size(bytes) {
  const mib = bytes / 2 ** 20;
  return mib >= 1024 ? `${(mib / 1024).toFixed(1)} GiB` : `${mib.toFixed(mib < 10 ? 1 : 0)} MiB`;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (sessionStorage.key) headers.Authorization = `Bearer ${sessionStorage.key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error?.message ?? response.statusText), { status: response.status });
}

// The machine

// `parts` is a list of [name, bytes], which fill `capacity` as far as they reach.
function drawMemory(title, capacity, parts) {
  const bar = make("div", "bar");
  const legend = make("div", "legend");
  parts.forEach(([name, bytes], index) => {
    if (!(bytes > 0)) return;
    const [piece, swatch] = [make("span", ""), make("i", "")];
    piece.style.background = swatch.style.background = `var(--part${index % 5})`;
    piece.style.width = percent(bytes / capacity);
    bar.append(piece);
    legend.append(make("span", "", swatch, `${size(bytes)} ${name}`));
  });
  return make("div", "memory", make("p", "", title), bar, legend);
}

function drawPool(pool) {
  const parts = Object.entries(pool.pages).map(([node, pages]) => [`on node ${node}`, pages * PAGE_BYTES]);
  return drawMemory(`In RAM, the ${pool.name} pool: ${size(pool.bytes)}`, pool.bytes, parts);
}

function drawRank(rank, index, gpu, pools) {
  const { memory } = rank;
  const cacheBytes = Number(rank.tiers?.cache?.bytes ?? 0) + Number(rank.tiers?.cache?.resident_bytes ?? 0);
  const hotBytes = gpu ? 0 : Number(rank.tiers?.hot_bytes ?? 0);  // A CPU rank's weights include it.
  const parts = [
    ["weights", memory.weight_bytes - cacheBytes - hotBytes],
    ["KV", memory.kv_bytes],
    ["expert cache", cacheBytes],
    ["working", memory.working_bytes],
    gpu ? ["runtime", memory.runtime_bytes] : ["hot pool", hotBytes],
  ];
  const title = gpu ? `VRAM: ${size(memory.total_bytes)} of ${size(gpu.total_bytes)}` : `RAM: ${size(memory.total_bytes)}`;
  const device = gpu ? `GPU ${gpu.index}, ${gpu.name}` : "CPU";
  const card = make("div", "rank",
    make("h4", "", `Rank ${index}`, make("small", "", `${device}, cores ${rank.cpus}`)),
    drawMemory(title, (gpu ?? memory).total_bytes, parts),
    ...pools.filter((pool) => pool.rank === index).map(drawPool));
  if (memory.spilled_file_bytes > 0) card.append(make("p", "", `In the file: ${size(memory.spilled_file_bytes)} of experts`));
  return card;
}

function drawHost({ plan, pools }, topology, host) {
  const isUsed = (index) => plan.ranks.some((rank) => rank.host === host && rank.gpu === index);
  const homeOf = (cpus) => topology.nodes.find((node) => node.cpus.includes(parseInt(cpus, 10))) ?? topology.nodes[0];
  const idleGpus = topology.gpus.filter((gpu) => !isUsed(gpu.index));
  return topology.nodes.map((node, position) => {
    const cards = make("div", "ranks");
    plan.ranks.forEach((rank, index) => {
      const gpu = topology.gpus.find((candidate) => candidate.index === rank.gpu);
      if (rank.host === host && homeOf(rank.cpus) === node) cards.append(drawRank(rank, index, gpu, pools));
    });
    for (const gpu of idleGpus) {
      if (gpu.numa_node !== node.id && (gpu.numa_node >= 0 || position > 0)) continue;
      const use = gpu.claimed ? "another Yoke's" : "not used";
      cards.append(make("div", "rank", make("h4", "", `GPU ${gpu.index}`, make("small", "", `${gpu.name}, ${use}`))));
    }
    const facts = `${node.cpus.length} cores, ${size(node.free_bytes)} free at the start`;
    const name = `${plan.hosts.length > 0 ? `${plan.hosts[host]}, ` : ""}NUMA node ${node.id}`;
    return make("div", "node", make("h3", "", name, make("small", "", facts)), cards);
  });
}

function drawMachine(status, topology) {
  const { plan } = status;
  byId("machine").replaceChildren(...[topology, ...(topology.joined_hosts ?? [])].flatMap((own, host) => drawHost(status, own, host)));

  const isUsed = (index) => plan.ranks.some((rank) => rank.host === 0 && rank.gpu === index);
  const describe = (link) => (link.nvlinks > 0 ? `${link.nvlinks} NVLinks` : `PCIe (${link.path.replace("PCIE_PATH_", "")})`);
  show("links", topology.links.filter((link) => isUsed(link.first) && isUsed(link.second))
    .map((link) => `GPUs ${link.first} and ${link.second}: ${describe(link)}`).join("; "));
  show("plan", `${plan.split} split, a context of ${plan.context} tokens, ${plan.parallel} sequences at once`);
}

// The figures

const speeds = [];
let earlier = null;
let topology = null;

function showFigures(status) {
  const now = { status, seconds: performance.now() / 1000 };
  const rate = (field) => (earlier ? Math.max(status[field] - earlier.status[field], 0) / (now.seconds - earlier.seconds) : 0);
  speeds.push(rate("generated_tokens"));
  speeds.splice(0, speeds.length - HISTORY_POINTS);
  const top = Math.max(...speeds, 1);
  const points = speeds.map((speed, i) => `${HISTORY_POINTS - speeds.length + i},${20 - (20 * speed) / top}`);
  byId("history").setAttribute("points", points.join(" "));
  show("speed", speeds.at(-1).toFixed(0));
  show("prompt-speed", rate("prompt_tokens").toFixed(0));
  show("hit-rate", status.experts ? percent(status.experts.hit_rate) : "all");
  show("reuse", percent(status.cached_tokens / (Number(status.cached_tokens) + Number(status.prompt_tokens) || 1)));
  show("requests", `${status.running_requests} + ${status.queued_requests}`);
  show("restarts", status.restarts);
  earlier = now;
}

function showState(state, notice) {
  show("state", state);
  byId("state").className = state;
  show("notice", notice);
  byId("notice").hidden = !notice;
}

function describeTrouble({ progress, error }) {
  const share = progress?.total_bytes > 0 ? `, ${percent(progress.done_bytes / progress.total_bytes)}` : "";
  return [error, progress && progress.activity + share].filter(Boolean).join("; ");
}

function listModels(models) {
  const list = byId("models");
  const names = models.map((model) => model.name);
  list.hidden = names.length < 2;
  if (names.join() === [...list.options].map((option) => option.value).join()) return;
  list.replaceChildren(...names.map((name) => new Option(name, name)));
}

async function refresh() {
  try {
    const status = await (await call("status")).json();
    byId("login").hidden = true;
    show("model", status.model);
    showState(status.state.replace("STATE_", "").toLowerCase(), describeTrouble(status));
    byId("main").hidden = status.loads === "0";
    byId("hardware").hidden = !status.plan;
    listModels(status.models);
    showFigures(status);
    if (!status.plan) return;
    if (topology?.loads !== status.loads) topology = { ...await (await call("topology")).json(), loads: status.loads };
    drawMachine(status, topology);
  } catch (error) {
    earlier = topology = null;
    byId("login").hidden = error.status !== 401;
    showState(error.status ? "locked" : "unreachable", error.message);
  }
}

async function poll() {
  await refresh();
  setTimeout(poll, POLL_MILLISECONDS);
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.key = byId("key").value.trim();
  refresh();
};

poll();
