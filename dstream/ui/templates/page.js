// Shows what the server sends: parts as escaped HTML, and the charts' data. An event may leave out what has not changed.
// When the server goes, the last state stays on show, and the browser keeps trying, so a restarted job is picked up.
"use strict";

const SILENCE_MS = 5000;
const ended = document.getElementById("ended");
const query = new URLSearchParams(location.search);
query.set("tab", Math.random());
const items = fetch("charts").then((response) => response.json());
const state = {};
let sources;
let charted;
let silence;

// Changes only what differs, so that scroll positions and selected text survive.
function patch(shown, wanted) {
  const fresh = [...wanted.childNodes];
  while (shown.childNodes.length > fresh.length) shown.lastChild.remove();
  fresh.forEach((node, at) => {
    const old = shown.childNodes[at];
    if (!old) shown.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old.isEqualNode(node)) return;
    else if (node.nodeType !== Node.ELEMENT_NODE) old.nodeValue = node.nodeValue;
    else {
      for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of node.attributes) old.setAttribute(name, value);
      patch(old, node);
    }
  });
}

// With a notice, nothing is being heard, so no status that could have changed is shown as the present one.
function draw(notice) {
  const { title, at, columns, goodbye, ...parts } = state;
  for (const [id, html] of Object.entries(parts)) {
    const wanted = Object.assign(document.createElement("template"), { innerHTML: html }).content;
    for (const badge of notice ? wanted.querySelectorAll(".ds-ongoing") : []) {
      Object.assign(badge, { className: "ds-badge", textContent: `was ${badge.textContent}` });
    }
    patch(document.getElementById(id), wanted);
  }
  ended.textContent = notice && at ? `${notice} This is its last state, as of ${at} UTC.` : notice;
  ended.hidden = !notice;
  const hasEnded = document.querySelector("#heading :is(.ds-failed, .ds-stopped, .ds-finished)");
  document.title = notice && !hasEnded ? "no answer · dstream" : title;
}

async function embedCharts() {
  for (const item of await items) {
    await Bokeh.embed.embed_item(item, document.getElementById("charts").appendChild(document.createElement("div")));
  }
  return Bokeh.documents.map((chart) => chart.get_model_by_name("batches"));
}

async function drawCharts() {
  const text = JSON.stringify(state.columns);
  document.getElementById("recent").hidden = !state.columns.batch.length;
  if (!state.columns.batch.length || text === charted) return;
  charted = text;
  const data = JSON.parse(text, (key, value) => value ?? NaN); // A line breaks at NaN, which JSON cannot hold.
  for (const source of await (sources ??= embedCharts())) source.data = data;
}

function expectEvent() {
  clearTimeout(silence);
  silence = setTimeout(() => draw("The job's process does not answer: it may have been killed or suspended."), SILENCE_MS);
}

function listen() {
  const events = new EventSource(`events?${query}`);
  events.onmessage = (event) => {
    Object.assign(state, { goodbye: undefined }, JSON.parse(event.data));
    draw(state.goodbye);
    drawCharts();
    if (state.goodbye) clearTimeout(silence);
    else expectEvent();
  };
  events.onerror = () => {
    if (events.readyState === EventSource.CLOSED) setTimeout(listen, 250); // Such as after a proxy's error page.
  };
}

expectEvent();
listen();
