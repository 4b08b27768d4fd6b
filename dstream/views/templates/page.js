// Shows what the server sends. Each event holds only what has changed: parts as escaped HTML, and the charts' data.
// When the server goes, the last state stays on show, and the browser keeps trying, so a restarted job is picked up.
"use strict";

const ended = document.getElementById("ended");
const events = new EventSource(`events${location.search}`);
const items = fetch("charts").then((response) => response.json());
let sources;
let saidGoodbye = false;

async function embedCharts() {
  for (const item of await items) {
    await Bokeh.embed.embed_item(item, document.getElementById("charts").appendChild(document.createElement("div")));
  }
  return Bokeh.documents.map((chart) => chart.get_model_by_name("batches"));
}

function announce(text) {
  ended.textContent = `${text} This is its last state, as of ${new Date().toLocaleTimeString()}.`;
  ended.hidden = false;
}

events.onopen = () => {
  ended.hidden = true;
  saidGoodbye = false;
};

events.onmessage = async (event) => {
  const { title, columns, goodbye, ...parts } = JSON.parse(event.data);
  for (const [id, html] of Object.entries(parts)) document.getElementById(id).innerHTML = html;
  if (title) document.title = title;
  if (goodbye) {
    saidGoodbye = true;
    announce(goodbye);
  }
  if (!columns) return;
  document.getElementById("recent").hidden = !columns.batch.length;
  if (columns.batch.length) for (const source of await (sources ??= embedCharts())) source.data = columns;
};

events.onerror = () => {
  if (saidGoodbye || !ended.hidden) return;
  announce("The job's process does not answer: it may have been killed.");
  const badge = document.querySelector("#heading .ds-badge");
  if (badge) Object.assign(badge, { className: "ds-badge", textContent: `was ${badge.textContent}` });
  document.title = "no answer · dstream";
};
