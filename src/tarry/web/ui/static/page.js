// Keeps the page current and sends its forms. Every bit of markup comes from the server.
"use strict";

const REFRESH_MILLISECONDS = 2000;
const DOUBLE_CLICK_MILLISECONDS = 1500;
const main = document.querySelector("main");
const pulse = document.getElementById("pulse");
const edited = new WeakSet();
let latestRequest = 0;
let mistakes = 0;

const parse = async (response) =>
  new DOMParser().parseFromString(await response.text(), "text/html");

const holdsEditedForm = (node) =>
  node instanceof Element && [...node.querySelectorAll("form")].some((form) => edited.has(form));

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

// Opened, selected, in focus, or a row that the reader has scrolled to.
function isBeingRead(node) {
  if (isSelected(node)) return true;
  if (!(node instanceof Element)) return false;
  const { top, bottom } = node.getBoundingClientRect();
  const isInView = scrollY > 0 && bottom > 0 && top < innerHeight;
  return (
    node.matches("[open], :has([open]), :focus-within") ||
    (isInView && node.matches("tr, .event:not(.value)"))
  );
}

// Makes `old` look like `fresh`, in place, so that focus, selection and open details survive.
function update(old, fresh) {
  if (!(old instanceof Element)) {
    if (old.nodeValue === fresh.nodeValue || isSelected(old)) return;
    old.nodeValue = fresh.nodeValue;
    return void showValues(old.parentElement.closest(".value"));
  }
  if (old.matches("[data-keep]:not(.confirm:not([open]))")) return;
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
  const gone = [...spare.values()].flat();
  const kept = new Set(gone.filter((node) => holdsEditedForm(node) || isBeingRead(node)));
  for (const node of gone) {
    if (kept.has(node)) node.classList?.add("outdated");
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
  const mayMove = old.tagName === "TBODY" && !kept.size && !scrollY && !isBeingRead(old);
  if (mayMove) reorder(old, pairs.map(([match, node]) => match ?? node));
}

function reorder(parent, nodes) {
  if (nodes.some((node, place) => parent.childNodes[place] !== node)) parent.append(...nodes);
}

// A token stays in the address's fragment, which a browser never sends, and travels in a body.
function load({ pathname, search, hash }, isPrivate) {
  const body = new URLSearchParams(hash.slice(1));
  return fetch(pathname + search, isPrivate && hash.includes("=") ? { method: "POST", body } : {});
}

async function refresh({ anew = false } = {}) {
  const request = ++latestRequest;
  const page = await load(location, main.hasAttribute("data-private")).then(parse).catch(() => null);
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

// Puts each message at its field, and the focus on the first.
function showRefusal(form, page) {
  const named = (name) => form.querySelector(`[name="${CSS.escape(name)}"]`);
  for (const { dataset, textContent } of page.querySelectorAll("[data-renewed]")) {
    const both = form.closest(".resume").querySelectorAll(`[name="${dataset.renewed}"]`);
    for (const input of both) input.value = textContent;
  }
  for (const { dataset, textContent } of page.querySelectorAll("[data-field]")) {
    const control = named(dataset.field);
    const message = Object.assign(document.createElement("span"), { textContent });
    message.className = "mistake toned failed";
    message.id = `mistake-${++mistakes}`;
    control?.closest(".field").append(message);
    control?.setAttribute("aria-invalid", "true");
    control?.setAttribute("aria-describedby", message.id);
  }
  (form.querySelector("[aria-invalid]") ?? named("json"))?.focus();
}

async function act(form, body) {
  const alert = form.querySelector("[role=alert]");
  const button = form.querySelector("button");
  // The second half of a double click may land on the fresh form that the first has led to.
  const sinceSent = Date.now() - sessionStorage.getItem("sent");
  if (!edited.has(form) && form.closest(".resume") && sinceSent < DOUBLE_CLICK_MILLISECONDS) {
    alert.textContent = "That looked like a double click. To send a blank form, press it again.";
    return sessionStorage.removeItem("sent");
  }
  button.disabled = true;
  alert.textContent = "";
  for (const each of form.querySelectorAll(".mistake")) each.remove();
  for (const each of form.querySelectorAll("[aria-invalid]")) each.removeAttribute("aria-invalid");
  try {
    const response = await fetch(form.getAttribute("action"), { method: "POST", body });
    if (response.ok) {
      if (form.closest(".resume")) sessionStorage.setItem("sent", Date.now());
      return location.assign(response.url);
    }
    const page = await parse(response);
    alert.textContent = (page.getElementById("problem") ?? page.body).textContent;
    showRefusal(form, page);
  } catch {
    alert.textContent = "The server did not answer. It is safe to send this again.";
  }
  button.disabled = false;
}

document.addEventListener("input", ({ target }) => target.form && edited.add(target.form));

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  if (form.hasAttribute("data-plain")) return void (form.querySelector("button").disabled = true);
  event.preventDefault();
  const body = new URLSearchParams(new FormData(form));
  if (form.hasAttribute("data-private")) location.assign(`${form.getAttribute("action")}#${body}`);
  else act(form, body);
});

async function showValues(details) {
  const place = details?.open && details.querySelector(":scope > .on-demand");
  if (!place || isSelected(place)) return;
  const address = (place.address ??= new URL(place.firstElementChild.href));
  const page = await load(address, Boolean(address.hash)).then(parse).catch(() => null);
  const values = page?.querySelector("#values, #problem");
  if (values) place.replaceChildren(...values.childNodes);
}

document.addEventListener("toggle", ({ target }) => showValues(target), true);

document.addEventListener("keydown", ({ key }) => {
  const popUp = key === "Escape" && document.querySelector(":is(.confirm, .inline)[open]");
  if (!popUp) return;
  popUp.open = false;
  popUp.querySelector("summary").focus();
});

// A bar of the timeline leads to its event, which opens.
const openEvent = (hash) => document.getElementById(hash.slice(1))?.setAttribute("open", "");
if (location.hash.startsWith("#event-")) openEvent(location.hash);
document.addEventListener("click", ({ target }) => {
  const link = target.closest("a[href^='#event-']");
  if (link) openEvent(link.hash);
});

// Going back may restore a page whose form has been sent.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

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
