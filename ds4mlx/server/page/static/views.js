// What messages look like. Text enters the document as text nodes, except for the server's rendering of Markdown.

import { split } from "./content.js";
import { call } from "./server.js";

const FRAME_MS = 50;
const REST_FACTOR = 4; // a pause this many times as long as a rendering follows it, which leaves the CPU to the engine

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const button = (label, onclick, properties = {}) =>
  element("button", { type: "button", className: "quiet", onclick, ...properties }, label);

const count = (number) => number.toLocaleString("en-US");
const percent = (share) => `${Math.round(100 * share)}%`;

function copyButton(text, ariaLabel) {
  const node = button("Copy", copy, { ariaLabel });
  async function copy() {
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(text());
    } else {
      // A page that another machine serves by plain HTTP has no clipboard API.
      const fill = (event) => {
        event.clipboardData.setData("text/plain", text());
        event.preventDefault();
      };
      document.addEventListener("copy", fill, { once: true });
      document.execCommand("copy");
    }
    node.textContent = "Copied";
    setTimeout(() => (node.textContent = "Copy"), 1500);
  }
  return node;
}

function fragment(html) {
  const { content } = element("template", { innerHTML: html });
  for (const link of content.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const pre of content.querySelectorAll("pre")) {
    const copy = copyButton(() => pre.textContent.replace(/\n$/, ""), "Copy code");
    const figure = element("figure", {}, element("figcaption", {}, element("span", {}, pre.dataset.language), copy));
    pre.replaceWith(figure);
    figure.append(pre);
  }
  return content;
}

/** Markdown that arrives in pieces. Blocks that have ended are rendered once, so a frame's cost does not grow. */
class Markdown {
  node = element("div", { className: "markdown" });
  #source = ""; // of the open blocks
  #open = [];
  #isWhole = false;
  #isStale = false;
  #isRendering = false;

  add(text, isWhole = false) {
    // A long code block is rendered seldom, so its new text is shown at once, and coloured later.
    if (this.#open.at(-1)?.tagName === "FIGURE" && !text.includes("`")) {
      this.#open.at(-1).querySelector("code").append(text);
    }
    this.#source += text;
    this.#isWhole = isWhole;
    this.#isStale = true;
    if (!this.#isRendering) this.#renderWhileStale();
  }

  async #renderWhileStale() {
    this.#isRendering = true;
    while (this.#isStale) {
      this.#isStale = false;
      const started = performance.now();
      await this.#render();
      const pause = Math.min(Math.max(FRAME_MS, REST_FACTOR * (performance.now() - started)), 1000);
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
    this.#isRendering = false;
  }

  async #render() {
    const text = this.#source;
    let blocks;
    try {
      blocks = await call("markdown", { text, is_whole: this.#isWhole });
    } catch {
      this.#show([], [element("p", { className: "plain" }, text)]);
      return;
    }
    const since = this.#source.slice(text.length);
    const open = [...fragment(blocks.open).children];
    const code = open.at(-1)?.tagName === "FIGURE" && open.at(-1).querySelector("code");
    if (code) {
      if (!text.endsWith("\n")) removeFinalNewline(code); // which the highlighter has added
      code.append(since.split("`")[0]);
    }
    this.#source = blocks.rest + since;
    this.#show([fragment(blocks.settled)], open);
  }

  #show(settled, open) {
    for (const node of this.#open) node.remove();
    this.node.append(...settled, ...open);
    this.#open = open;
  }
}

function removeFinalNewline(code) {
  if (code.lastChild instanceof Text) code.lastChild.data = code.lastChild.data.replace(/\n$/, "");
}

/** A file of a message. With `remove`, it is one of the draft's. */
export function fileView({ name, part, summary = "" }, remove) {
  const url = part?.image_url?.url;
  const item = element("li", { title: `${name} ${summary}`.trim() });
  const label = element("span", { className: "name" }, name);
  if (url?.startsWith("data:")) {
    const image = element("img", { src: url, alt: name, onerror: () => image.replaceWith(label) }); // such as HEIC
    item.append(image);
  } else {
    item.append(label, element("small", {}, summary));
  }
  if (remove) item.append(button("×", remove, { ariaLabel: `Remove ${name}` }));
  return item;
}

export class ReplyView {
  #text = "";
  #markdown = new Markdown();
  #thought = element("div", { className: "plain" });
  #summary = element("summary", {}, "Reasoning");
  #reasoning = element("details", { hidden: true }, this.#summary, this.#thought);
  #progress = element("progress", { ariaLabel: "Reading the prompt" });
  #label = element("span", {}, "Waiting for the model");
  #activity = element("div", { className: "activity" }, this.#progress, this.#label);
  #answerNow;
  node = element("article", { className: "assistant", ariaLabel: "Reply", ariaBusy: "true" });

  constructor(endThinking) {
    this.#answerNow = button("Answer now", endThinking, { className: "quiet answer-now", hidden: true });
    this.node.append(this.#answerNow, this.#reasoning, this.#markdown.node, this.#activity);
  }

  read({ done, total }) {
    Object.assign(this.#progress, { max: total, value: done });
    this.#label.textContent = `Reading ${count(done)} of ${count(total)} tokens`;
  }

  think(text) {
    this.#activity.remove();
    this.#setThinking(true);
    this.#reasoning.hidden = false;
    this.#thought.append(text);
  }

  write(text, isWhole = false) {
    this.#activity.remove();
    this.#setThinking(false);
    this.#text += text;
    this.#markdown.add(text, isWhole);
  }

  /** End the reply, with the rest of its text. */
  close(text = "") {
    this.write(text, true);
    const copy = this.#text ? [copyButton(() => this.#text, "Copy reply")] : [];
    this.node.append(element("div", { className: "actions" }, ...copy));
    this.node.ariaBusy = "false";
  }

  #setThinking(isThinking) {
    this.#summary.textContent = isThinking ? "Thinking…" : "Reasoning";
    this.#answerNow.hidden = !isThinking;
  }
}

export function messageView(message) {
  if (message.role === "assistant") {
    const view = new ReplyView();
    if (message.reasoning_content) view.think(message.reasoning_content);
    view.close(split(message.content).words);
    return view.node;
  }
  const { files, words } = split(message.content);
  const text = element("div", { className: "plain", dir: "auto", hidden: !words }, words);
  if (message.role !== "user") {
    return element("article", {}, element("details", {}, element("summary", {}, "System prompt"), text));
  }
  const list = element("ul", { className: "files" }, ...files.map((file) => fileView(file)));
  const actions = element("div", { className: "actions" });
  return element("article", { className: "user", ariaLabel: "Your message" }, list, text, actions);
}

export function statsLine(stats, context) {
  const experts = stats.expert_hits + stats.expert_misses;
  const gigabytes = stats.peak_memory / 1e9;
  const memory = gigabytes >= 1 ? `${gigabytes.toFixed(1)} GB` : `${Math.round(1000 * gigabytes)} MB`;
  const figures = [
    stats.decode_seconds && `${(stats.generated_tokens / stats.decode_seconds).toFixed(1)} tok/s`,
    stats.drafted && `${percent(stats.accepted / stats.drafted)} of drafts kept`,
    experts && `${percent(stats.expert_hits / experts)} expert hits`,
    `context ${count(stats.prompt_tokens + stats.generated_tokens)} / ${count(context)}`,
    stats.peak_memory && `${memory} of memory`,
  ];
  return figures.filter(Boolean).join(" · ");
}
