"use strict";
// Everything in `data` came from users, models or tools: it only ever becomes text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const ROW = 25, NEARBY_EVENTS = 40, MAX_NODES = 16, MAX_LINKS = 50, MIN_LABEL_PIXELS = 36;

const spanById = new Map(data.spans.map((span) => [span.id, Object.assign(span, { children: [] })]));
for (const span of data.spans) spanById.get(span.parent)?.children.push(span);
const roots = data.spans.filter((span) => !span.parent);
const allEvents = data.events.map(([seq, ms, chain, agent, type, fields]) => ({ seq, ms, chain, agent, type, fields }));
let spans, events, indexOf, place, chosen;

function make(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function drawn(tag, attributes, ...children) {
  const node = document.createElementNS($("topology").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const clip = (text, length) => (text.length > length ? text.slice(0, length - 1) + "…" : text);
const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function title(span) {
  if (span.kind === "model") return `model · ${span.text}`;
  if (span.kind === "agent") return clip(span.text, 160);
  return clip(`${span.kind === "op" ? "" : span.kind + " "}${span.name} ${span.text}`, 160);
}

function spent(spends) {
  const sum = (name) => spends.reduce((total, spend) => total + spend[name], 0);
  if (!sum("calls")) return [];
  const about = sum("estimated_calls") ? "~" : "";
  const money = `${about}$${sum("usd").toFixed(4)}${sum("unpriced_calls") ? "+" : ""}`;
  return [count(sum("calls"), "model call"), about + count(sum("tokens"), "token"), sum("unpriced_calls") === sum("calls") ? "no price" : money];
}

// The timeline

function showChain() {
  const index = Number($("chain").value), shown = index < 0 ? roots : [roots[index]];
  spans = data.spans.filter((span) => index < 0 || span.chain_id === shown[0].chain_id).sort((a, b) => a.id - b.id);
  events = allEvents.filter((event) => index < 0 || event.chain === index);
  indexOf = new Map(events.map((event, at) => [event.seq, at]));
  // Time passes only while some chain is open, so the wait between two messages takes no room.
  let elapsed = 0, busyUntil = 0;
  events.forEach((event, at) => {
    if (event.seq <= busyUntil) elapsed += Math.max(0, event.ms - events[at - 1].ms);
    busyUntil = Math.max(busyUntil, spanById.get(event.seq)?.end_seq ?? 0);
    event.elapsed = elapsed;
  });
  $("totals").textContent = [duration(elapsed), ...spent(shown.map((root) => root.spend)), count(events.length, "event")].join(" · ");
  $("even").checked = elapsed < 20 * spans.length; // too quick for the clock to tell the spans apart
  $("slider").max = events.length - 1; // first, or the old maximum would cap the value
  $("slider").value = events.length - 1;
  drawLanes();
  choose(spans[0]);
}

function drawLanes() {
  const total = events.at(-1).elapsed, even = $("even").checked || !total;
  place = (at) => 100 * (even ? at / Math.max(events.length - 1, 1) : events[at].elapsed / total);
  const ruler = make("div", "track");
  for (let fifth = 0; fifth < 5; fifth++) {
    const at = Math.round(((events.length - 1) * fifth) / 5);
    const tick = make("span", "tick", even ? `event ${events[at].seq}` : duration((total * fifth) / 5));
    tick.style.left = `${even ? place(at) : fifth * 20}%`;
    ruler.append(tick);
  }
  const lanes = new Map(), pixels = ($("lanes").clientWidth - 146) / 100;
  for (const span of spans) {
    if (!lanes.has(span.agent)) lanes.set(span.agent, { track: make("div", "track"), busyUntil: [] });
    const { track, busyUntil } = lanes.get(span.agent), parent = spanById.get(span.parent);
    const left = place(indexOf.get(span.id)), right = place(indexOf.get(span.end_seq));
    span.row = parent?.agent === span.agent ? parent.row + 1 : 0;
    while (busyUntil[span.row] > span.id) span.row++;
    busyUntil[span.row] = span.end_seq;
    span.bar = make("button", `span ${span.kind} ${span.status}`, (right - left) * pixels > MIN_LABEL_PIXELS ? title(span) : "");
    span.bar.title = title(span);
    span.bar.onclick = () => choose(span);
    Object.assign(span.bar.style, { left: `${left}%`, width: `${right - left}%`, top: `${span.row * ROW}px` });
    span.bar.classList.toggle("chosen", span === chosen);
    span.bar.classList.toggle("brief", right - left < 1);
    track.append(span.bar);
    track.style.height = `${busyUntil.length * ROW}px`;
  }
  $("lanes").replaceChildren(make("div", "lane ruler", make("div", "name"), ruler));
  for (const [agent, { track }] of lanes) $("lanes").append(make("div", "lane", make("div", "name", agent), track));
  moveTo(Number($("slider").value));
}

function moveTo(at) {
  const now = events[at];
  $("slider").value = at;
  $("position").textContent = `event ${now.seq} · ${duration(now.elapsed)}`;
  $("cursor").style.left = `${place(at)}%`;
  const first = Math.max(0, at - NEARBY_EVENTS);
  const rows = events.slice(first, at + NEARBY_EVENTS).map((event, offset) => {
    const cells = [event.seq, event.agent ?? "", event.type, event.fields].map((text) => make("span", "", text));
    const row = make("div", event === now ? "now" : event.seq > now.seq ? "future" : "", ...cells);
    row.title = event.fields;
    row.onclick = () => {
      moveTo(first + offset);
      const span = spanById.get(event.seq) ?? spans.find((span) => span.end_seq === event.seq);
      if (span) choose(span);
    };
    return row;
  });
  $("events").replaceChildren(...rows);
  $("events").scrollTop = rows[at - first].offsetTop - $("events").clientHeight / 2;
  drawTopology(now.seq);
}

// The topology

function wires({ kind, members, leader }, shown) {
  if (kind === "pipeline") return members.slice(1).map((member, at) => [members[at], member]);
  const near = members.filter((member) => shown.includes(member));
  return kind === "team" ? near.map((member) => [leader, member]) : near.flatMap((a, at) => near.slice(at + 1).map((b) => [a, b]));
}

function drawTopology(seq) {
  const known = new Map();
  for (const [at, key, value] of data.organisation) if (at <= seq) known.set(key, value);
  const agent = (name) => known.get(`agent/${name}`);
  const involved = new Set(spans.map((span) => span.agent));
  const topologies = [...known].filter(([key, t]) => key.startsWith("topology/") && t?.members.some((m) => involved.has(m))).map(([, t]) => t);
  const all = [...new Set([...involved, ...topologies.flatMap((t) => t.members)])].filter(agent), names = all.slice(0, MAX_NODES);
  const spot = new Map(names.map((name, at) => {
    const angle = (2 * Math.PI * at) / names.length - Math.PI / 2;
    return [name, names.length > 1 ? [170 + 112 * Math.cos(angle), 150 + 122 * Math.sin(angle)] : [170, 150]];
  }));
  const edges = new Map(), busy = new Set();
  const edge = (from, to, look) => from !== to && spot.has(from) && spot.has(to) && edges.set(`${from} ${to}`, [from, to, look]);
  for (const topology of topologies) for (const [from, to] of wires(topology, names)) edge(from, to, "");
  for (const name of names) edge(agent(name).parent, name, "spawned");
  const begun = spans.filter((span) => span.id <= seq), open = begun.filter((span) => span.end_seq > seq || span.status === "open");
  for (const span of begun) edge(spanById.get(span.parent)?.agent, span.agent, "used");
  for (const span of open) {
    edge(spanById.get(span.parent)?.agent, span.agent, "used waiting");
    busy.add(span.agent);
  }
  const halfWidth = (name) => 12 + 3.6 * Math.min(name.length, 12);
  const lines = [...edges.values()].map(([from, to, look]) => {
    const [x1, y1] = spot.get(from), [x, y] = spot.get(to);
    const short = Math.min((halfWidth(to) + 3) / Math.abs(x - x1), 17 / Math.abs(y - y1), 1);
    return drawn("line", { x1, y1, x2: x - (x - x1) * short, y2: y - (y - y1) * short, class: look });
  });
  const nodes = names.map((name) =>
    drawn("g", { transform: `translate(${spot.get(name)})`, class: busy.has(name) ? "busy" : "" },
      drawn("title", {}, `${name}: ${agent(name).role}`),
      drawn("rect", { x: -halfWidth(name), y: -14, width: 2 * halfWidth(name), height: 28, rx: 8 }),
      drawn("text", {}, clip(name, 12))));
  const arrow = drawn("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" }, drawn("path", { d: "M0 0 8 4 0 8z" }));
  const bottom = Math.max(150, ...[...spot.values()].map(([, y]) => y));
  $("topology").setAttribute("viewBox", `0 0 340 ${bottom + 30}`);
  $("topology").replaceChildren(arrow, ...lines, ...nodes);
  const notes = topologies.map((t) => `${t.name}: ${t.kind} of ${t.members.join(", ")}${t.leader ? `, led by ${t.leader}` : ""}`);
  $("wiring").textContent = [...notes, ...(all.length > names.length ? [`${count(all.length - names.length, "more agent")} not drawn`] : [])].join("\n");
}

// One span

function fold(name, text, open) {
  const node = make("details", "", make("summary", "", make("b", "", name), make("span", "preview", "  " + clip(text, 120))), make("pre", "", text));
  node.open = open;
  return node;
}

function prompt(request) {
  const messages = [];
  for (let link = request.history; link >= 0; link = data.links[link][0]) messages.push(data.links[link][1]);
  const folds = [request.system, ...messages.reverse()].map((number, at) => {
    const { role, content, ...rest } = JSON.parse(data.texts[number]);
    const more = Object.keys(rest).length ? [JSON.stringify(rest)] : [];
    return fold(role, [...(content ? [content] : []), ...more].join("\n"), at > 0 && at > messages.length - 3);
  });
  const offered = Object.entries(JSON.parse(data.texts[request.offer])).filter(([, value]) => value);
  return [...offered.map(([name, value]) => fold(name, JSON.stringify(value, null, 1), false)), ...folds];
}

function choose(span) {
  chosen?.bar.classList.remove("chosen");
  (chosen = span).bar.classList.add("chosen");
  const link = (other) => Object.assign(make("button", `${other.kind} ${other.status}`, `${other.agent}: ${title(other)}`), { onclick: () => choose(other) });
  const section = (name, nodes) => (nodes.length ? [make("h2", "", name), ...nodes] : []);
  const text = (value) => (value ? [make("pre", "", value)] : []);
  const request = data.requests[span.id], parent = spanById.get(span.parent);
  const facts = [span.agent, span.status === "open" ? "unfinished" : span.status, duration(span.end_ms - span.start_ms), `events ${span.id} to ${span.end_seq}`];
  const usage = request && span.status === "ok" ? [`${span.input_tokens} in, ${span.output_tokens} out of at most ${request.max_tokens}`] : [];
  const outcome = section(span.status === "error" ? "Error" : request ? "Reply" : "Result", text(span.result));
  const more = span.children.length - MAX_LINKS;
  $("detail").replaceChildren(
    make("h1", "", make("span", `badge ${span.kind}`, span.kind), span.name),
    make("p", "", facts.join(" · ")),
    make("p", "", [...spent([span.spend]).slice(request ? 1 : 0), ...usage].join(" · ")),
    ...(request ? [...outcome, ...section("Exact prompt", prompt(request))] : [...section(span.kind === "refusal" ? "Reason" : "Request", text(span.text)), ...outcome]),
    ...section("Steps", [...span.children.slice(0, MAX_LINKS).map(link), ...(more > 0 ? [make("p", "", `and ${more} more`)] : [])]),
    ...section("Part of", parent ? [link(parent)] : []),
    make("h2", "", "Go back to before this"),
    make("pre", "", `reyn rewind ${data.before[span.id]}`),
  );
  $("detail").scrollTop = 0;
}

roots.forEach((root, index) => $("chain").add(new Option(`${root.chain_id.slice(0, 8)}  ${root.agent}: ${clip(title(root), 70)}`, index)));
if (roots.length > 1) $("chain").add(new Option(`All ${roots.length} chains`, -1), 0);
$("chain").value = roots.length - 1;
$("chain").onchange = showChain;
$("even").onchange = drawLanes;
$("zoom").oninput = () => ($("canvas").style.width = `${100 * 2 ** $("zoom").value}%`);
$("zoom").onchange = drawLanes;
$("slider").oninput = () => moveTo(Number($("slider").value));
showChain();
