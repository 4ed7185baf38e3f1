// Keeps the page current and sends its forms. Every bit of markup comes from the server.
"use strict";

const REFRESH_MILLISECONDS = 2000;
const main = document.querySelector("main");
const pulse = document.getElementById("pulse");
const edited = new WeakSet();
let latestRequest = 0;

const parse = async (response) =>
  new DOMParser().parseFromString(await response.text(), "text/html");

const holdsEditedForm = (node) =>
  node instanceof Element && [...node.querySelectorAll("form")].some((form) => edited.has(form));

// Makes `old` look like `fresh`, in place, so that focus, selection and open details survive.
function update(old, fresh) {
  if (!(old instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  updateChildren(old, fresh);
}

function updateChildren(old, fresh) {
  const key = (node) => `${node.nodeName} ${node.getAttribute?.("id") ?? ""}`;
  const spare = new Map();
  for (const node of old.childNodes) {
    if (!spare.has(key(node))) spare.set(key(node), []);
    spare.get(key(node)).push(node);
  }
  const pairs = [...fresh.childNodes].map((node) => [spare.get(key(node))?.shift(), node]);
  for (const node of [...spare.values()].flat()) {
    if (holdsEditedForm(node)) node.classList.add("outdated");
    else node.remove();
  }
  // Moving a node would take the focus from it, so those that stay are never moved.
  let previous = null;
  for (const [match, node] of pairs) {
    if (match) update(match, node);
    else if (previous) previous.after(node);
    else old.prepend(node);
    previous = match ?? node;
  }
  if (old.tagName === "TBODY") reorder(old, pairs.map(([match, node]) => match ?? node));
}

function reorder(parent, nodes) {
  if (nodes.some((node, place) => parent.childNodes[place] !== node)) parent.append(...nodes);
}

// A token stays in the address's fragment, which a browser never sends, and travels in a body.
function currentPage() {
  const fragment = location.hash.slice(1);
  const isPrivate = main.hasAttribute("data-private") && fragment.includes("=");
  const options = isPrivate ? { method: "POST", body: new URLSearchParams(fragment) } : {};
  return fetch(location.pathname + location.search, options);
}

async function refresh({ anew = false } = {}) {
  const request = ++latestRequest;
  const page = await currentPage().then(parse).catch(() => null);
  if (request !== latestRequest) return;
  const fresh = page?.querySelector("main");
  const isUsable = Boolean(fresh) && (anew || !fresh.querySelector("#problem"));
  pulse.textContent = isUsable ? "Live" : "Not updating";
  pulse.className = isUsable ? "live" : "stalled";
  if (!isUsable) return;
  if (anew) main.replaceChildren(...fresh.childNodes);
  else updateChildren(main, fresh);
}

async function keepCurrent() {
  if (!document.hidden) await refresh();
  setTimeout(keepCurrent, REFRESH_MILLISECONDS);
}

async function act(form, body) {
  const alert = form.querySelector("[role=alert]");
  const button = form.querySelector("button");
  button.disabled = true;
  try {
    const response = await fetch(form.action, { method: "POST", body });
    if (response.ok) return location.assign(response.url);
    const page = await parse(response);
    alert.textContent = (page.getElementById("problem") ?? page.body).textContent;
  } catch {
    alert.textContent = "The server did not answer. It is safe to send this again.";
  } finally {
    button.disabled = false;
  }
}

document.addEventListener("input", ({ target }) => target.form && edited.add(target.form));

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  event.preventDefault();
  const body = new URLSearchParams(new FormData(form));
  if (form.hasAttribute("data-private")) location.assign(`${form.action}#${body}`);
  else act(form, body);
});

document.addEventListener(
  "toggle",
  async ({ target }) => {
    const link = target.open && target.querySelector(":scope > .on-demand > a");
    if (!link) return;
    const page = await fetch(link.href).then(parse).catch(() => null);
    const values = page?.querySelector("#values, #problem");
    if (values) link.replaceWith(...values.childNodes);
  },
  true,
);

// A bar of the timeline leads to its event, which opens.
document.addEventListener("click", ({ target }) => {
  const link = target.closest("a[href^='#event-']");
  if (link) document.querySelector(link.getAttribute("href"))?.setAttribute("open", "");
});

if (main.hasAttribute("data-private")) {
  addEventListener("hashchange", () => refresh({ anew: true }));
  if (location.hash) {
    main.replaceChildren();
    refresh({ anew: true });
  }
}
if (main.hasAttribute("data-live")) {
  pulse.hidden = false;
  setTimeout(keepCurrent, REFRESH_MILLISECONDS);
}
