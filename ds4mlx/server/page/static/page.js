// The open chat: its turns, its saving, and the list of the others.

import { Composer } from "./composer.js";
import { join, split } from "./content.js";
import { call, enter, explain, replyEvents, useKey } from "./server.js";
import { ReplyView, button, element, messageView, statsLine } from "./views.js";

const SAVE_MS = 10_000; // between saves of a reply under way: what a crash can cost

const $ = (id) => document.getElementById(id);
const notify = (text = "") => ($("notice").textContent = text);
const report = (error) => notify(explain(error));

let start; // what the server has said of itself
let composer;
let chat; // {file, messages, settings}, the last being its own generation options; it has no file until it is first saved
let turn = null; // the reply under way: {stopper, ended}
let saving = Promise.resolve(); // saves take turns, since each names the revision that the last one left
let isUnsaved = false;

// Turns

const lastAsked = () => chat.messages.findLastIndex((message) => message.role === "user");

function send() {
  if (turn) return;
  const isEdit = composer.isEditing;
  const earlier = isEdit ? chat.messages.slice(0, lastAsked()) : chat.messages;
  const draft = composer.take();
  const putBack = () => (isEdit ? composer.edit(draft) : composer.putBack(draft));
  ask([...earlier, { role: "user", content: join(draft) }], putBack);
}

function retry() {
  composer.cancelEdit();
  ask(chat.messages.slice(0, lastAsked() + 1));
  $("draft").focus();
}

function edit() {
  if (!turn && lastAsked() >= 0) composer.edit(split(chat.messages[lastAsked()].content));
}

/** Start a turn. `putBack` returns its message to the composer; a retry has none. */
function ask(prompt, putBack) {
  const stopper = new AbortController();
  turn = { stopper };
  turn.ended = answer(prompt, putBack, stopper.signal).finally(() => {
    turn = null;
    showControls();
  });
}

async function stop() {
  turn?.stopper.abort();
  await turn?.ended;
}

/** The message is saved before the model sees it. An earlier answer stays until the new one has begun. */
async function answer(prompt, putBack, signal) {
  const before = chat.messages;
  const isNew = !chat.file;
  const replacesAnswer = prompt.length < before.length && Boolean(before.at(-1).content);
  const reply = { role: "assistant", content: "" };
  const id = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const view = new ReplyView(() => call("end_thinking", { id }).catch(report));
  notify();
  show(prompt);
  $("messages").append(view.node);
  if (putBack) chat.messages = replacesAnswer ? [...before, prompt.at(-1)] : prompt;
  await save();
  const saver = setInterval(save, SAVE_MS);
  let isRefused = false;
  try {
    const request = { messages: prompt, settings: chat.settings, tag: chat.file?.tag ?? null, id };
    for await (const { type, event, stats } of replyEvents(request, signal)) {
      if (type === "Progress") {
        view.read(event);
        continue;
      } else if (type === "Reasoning") {
        reply.reasoning_content = (reply.reasoning_content ?? "") + event.text;
        view.think(event.text);
      } else if (type === "Text") {
        reply.content += event.text;
        view.write(event.text);
      } else if (type === "Done") {
        notify(earlyEnd(event.reply));
      }
      if (reply.content || !replacesAnswer) chat.messages = [...prompt, reply];
      $("stats").textContent = statsLine(stats, start.context);
    }
  } catch (error) {
    isRefused = ["invalid_request_error", "request_too_large"].includes(error.type);
    if (!signal.aborted) report(error);
  }
  clearInterval(saver);
  if (!reply.content && (replacesAnswer || isRefused)) {
    chat.messages = before;
    putBack?.();
  }
  if (chat.messages.at(-1) === reply) {
    view.close();
    views.set(reply, view.node);
  } else {
    show(chat.messages);
  }
  if (isNew && chat.file && chat.messages === before) await discard().catch(report);
  else await save();
}

function earlyEnd({ finish_reason, finish_detail, stats }) {
  if (finish_reason !== "length") return "";
  if (finish_detail === "loop") return "The reply was stopped because the model kept repeating itself.";
  const isFull = stats.prompt_tokens + stats.generated_tokens >= start.context;
  return isFull ? "The reply stopped because the context is full." : "The reply stopped at the max-tokens limit.";
}

// Saved chats

function save() {
  const target = chat;
  if (start.saves) saving = saving.then(() => write(target)).catch(reportUnsaved);
  return saving;
}

async function write(target) {
  const { file, messages, settings } = target;
  const saved = await call("chats/save", { file, messages, settings }, { outlivesPage: true });
  target.file = saved.file;
  if (!saved.is_saved) throw new Error("The disk is full or cannot be written.");
  if (file && file.name !== saved.file.name) {
    notify(`Another window has changed this chat. This one goes on as ${saved.file.name}.`);
  }
  isUnsaved = false;
  listChats();
}

/** Delete the file of a chat whose first message has been refused. */
async function discard() {
  await saving;
  await call("chats/delete", { name: chat.file.name });
  chat.file = null;
  await listChats();
}

function reportUnsaved(error) {
  isUnsaved = true;
  notify(`This chat is not saved. ${explain(error)}`);
}

/** Leave the open chat for a saved one, or with no name for a new one. */
async function open(name) {
  await stop();
  if (isUnsaved && !confirm("This chat's last turns are not saved. Leave it?")) return;
  const blank = { file: null, messages: [], settings: {}, ...start.blank };
  const next = name ? await call("chats/open", { name }) : structuredClone(blank);
  await stop(); // a turn that has begun meanwhile belongs to the chat that is being left
  chat = next;
  isUnsaved = false;
  notify(chat.damage ? `This chat's file is damaged, and has lost ${chat.damage}.` : "");
  $("stats").textContent = "";
  composer.cancelEdit();
  showMenu(false);
  show(chat.messages);
  $("draft").focus();
  await listChats();
}

/** Take in the turns that another window has added, so that the next message follows them. */
async function refresh() {
  const { file } = chat;
  const saved = file && (await call("chats/open", { name: file.name }).catch(() => null));
  const isAtRest = !turn && !isUnsaved && !composer.isEditing && chat.file === file;
  if (saved && isAtRest && saved.file.revision !== file.revision) {
    chat = saved;
    show(chat.messages);
  }
  await listChats();
}

async function remove({ name, title }) {
  if (!confirm(`Delete “${title}”?`)) return;
  if (name === chat.file?.name) {
    await stop();
    isUnsaved = false;
    await open();
  }
  await call("chats/delete", { name });
  await listChats();
  $("search").focus();
}

let listed = "";

async function listChats() {
  if (!start.saves) return;
  sessionStorage.setItem("chat", chat.file?.name ?? ""); // not in the address, which the browser's history keeps
  const text = $("search").value;
  const { chats } = await call("chats/search", { text }).catch(() => ({}));
  const listing = JSON.stringify([chats, chat.file?.name]);
  if (!chats || text !== $("search").value || listing === listed) return; // an equal list would only take the focus
  listed = listing;
  const none = element("li", { className: "none" }, text ? "No chat holds that." : "Your chats will be listed here.");
  $("chats").replaceChildren(...(chats.length ? chats.map(chatView) : [none]));
}

function chatView(entry) {
  const label = element("span", {}, entry.title, element("small", {}, entry.passage));
  const ariaCurrent = entry.name === chat.file?.name ? "true" : null;
  const properties = { className: "chat", title: entry.name, ariaCurrent };
  const opener = button(label, () => open(entry.name).catch(report), properties);
  const remover = button("×", () => remove(entry).catch(report), { ariaLabel: `Delete ${entry.title}` });
  return element("li", {}, opener, remover);
}

// Drawing

const views = new WeakMap();
let isFollowing = true; // the reader is at the end, and so moves on with the reply

function show(messages) {
  for (const message of messages) if (!views.has(message)) views.set(message, messageView(message));
  $("messages").replaceChildren(...messages.map((message) => views.get(message)));
  $("welcome").hidden = messages.some((message) => message.role === "user");
  isFollowing = true;
  follow();
  showControls();
}

function follow() {
  if (isFollowing) $("scroller").scrollTop = $("scroller").scrollHeight;
}

function showControls() {
  if (document.activeElement === $("stop")) $("draft").focus();
  $("stop").hidden = !turn;
  $("send").hidden = Boolean(turn);
  $("think").ariaPressed = String(Boolean(chat.settings.think ?? start.think));
  for (const node of document.querySelectorAll(".on-last-turn")) node.remove();
  if (turn || lastAsked() < 0) return;
  const actions = (index) => $("messages").children[index].querySelector(".actions");
  actions(lastAsked()).append(button("Edit", edit, { className: "quiet on-last-turn" }));
  actions(chat.messages.length - 1)?.append(button("Retry", retry, { className: "quiet on-last-turn" }));
}

function showMenu(isOpen) {
  $("menu").ariaExpanded = String(isOpen);
  document.body.classList.toggle("menu-open", isOpen);
  if (isOpen) $("search").focus();
}

function listen() {
  $("new").onclick = () => open().catch(report);
  $("stop").onclick = stop;
  $("search").oninput = listChats;
  $("menu").onclick = () => showMenu($("menu").ariaExpanded !== "true");
  $("scroller").onclick = (event) => {
    showMenu(false);
    if (event.target.matches("summary")) isFollowing = Boolean(turn) && isFollowing;
  };
  $("think").onclick = () => {
    chat.settings.think = $("think").ariaPressed === "true" ? false : start.think || true;
    showControls();
  };
  let lastTop = 0;
  $("scroller").onscroll = () => {
    const { scrollTop, scrollHeight, clientHeight } = $("scroller");
    if (scrollHeight - scrollTop - clientHeight < 8) isFollowing = true;
    else if (scrollTop < lastTop) isFollowing = false;
    lastTop = scrollTop;
  };
  const sizes = new ResizeObserver(follow);
  sizes.observe($("messages"));
  sizes.observe($("scroller"));
  document.onkeydown = (event) => {
    if (event.isComposing) return;
    if (event.key === "ArrowUp" && event.target === $("draft") && !$("draft").value && !composer.isEditing) {
      event.preventDefault();
      edit();
    } else if (event.key === "Escape" && $("menu").ariaExpanded === "true") {
      showMenu(false);
      $("menu").focus();
    } else if (event.key === "Escape") {
      composer.cancelEdit();
      stop();
    }
  };
  window.onfocus = refresh;
  window.onbeforeunload = (event) => (isUnsaved ? event.preventDefault() : undefined);
  window.onpagehide = () => turn && save();
}

// Starting

async function connect() {
  const refusal = await enter().catch((error) => error); // no matter if this browser has the key already
  for (;;) {
    try {
      return await call("start");
    } catch (error) {
      if (error.type !== "authentication_error") throw error;
      if (refusal?.type === "permission_error") throw refusal;
      useKey(await askForKey());
    }
  }
}

function askForKey() {
  $("key-title").textContent = $("key").value ? "That key is wrong" : "This server needs a key";
  $("key").value = "";
  $("key-dialog").oncancel = (event) => event.preventDefault();
  $("key-dialog").showModal();
  return new Promise((resolve) => {
    $("key-form").onsubmit = (event) => {
      event.preventDefault();
      $("key-dialog").close();
      resolve($("key").value.trim());
    };
  });
}

async function main() {
  start = await connect();
  composer = new Composer({ fileLimit: start.file_limit, notify, send });
  $("model").textContent = start.model;
  if (start.is_demo) $("greeting").textContent = "This demo is a toy. Try “How do I get started?”";
  $("sidebar").hidden = $("menu").hidden = !start.saves;
  $("keeping").textContent = start.saves
    ? "Chats are saved on this machine, and you can continue them in the terminal."
    : "This chat is not saved. For your saved chats, run: ds4mlx chat --web";
  await open(start.saves && (sessionStorage.getItem("chat") ?? start.resume)).catch(() => open());
  listen();
  $("composer").inert = false;
  $("draft").focus();
}

main().catch(report);
