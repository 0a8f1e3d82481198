// The box in which the next message is written, and the files that are picked, dropped or pasted into it.

import { split } from "./content.js";
import { call, explain } from "./server.js";
import { fileView } from "./views.js";

const $ = (id) => document.getElementById(id);

export class Composer {
  #files = []; // one that is still being read has no part
  #setAside = null; // the draft, while an earlier message is being edited
  #fileLimit;
  #notify;

  constructor({ fileLimit, notify, send }) {
    this.#fileLimit = fileLimit;
    this.#notify = notify;
    $("composer").onsubmit = (event) => {
      event.preventDefault();
      if (this.#files.some((file) => !file.part)) notify("A file is still being read.");
      else if (this.#files.length || $("draft").value.trim()) send();
    };
    $("draft").onkeydown = (event) => {
      const isComposing = event.isComposing || event.keyCode === 229; // Safari ends a composition before its Enter
      if (event.key !== "Enter" || event.shiftKey || isComposing) return;
      event.preventDefault();
      if (event.altKey) document.execCommand("insertText", false, "\n");
      else $("composer").requestSubmit();
    };
    $("draft").oninput = () => this.#fit();
    $("cancel-edit").onclick = () => this.cancelEdit();
    $("attach").onclick = () => $("picker").click();
    $("picker").onchange = () => {
      this.#attach([...$("picker").files]);
      $("picker").value = "";
    };
    document.onpaste = (event) => {
      const { files, types } = event.clipboardData;
      const isText = types.includes("text/plain") && types.includes("text/html"); // office apps add a picture of it
      if (!files.length || isText) return;
      event.preventDefault();
      this.#attach([...files]);
    };
    document.ondragover = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      $("composer").classList.add("dropping");
    };
    document.ondragleave = () => $("composer").classList.remove("dropping");
    document.ondrop = (event) => {
      $("composer").classList.remove("dropping");
      if (!event.dataTransfer.files.length) return;
      event.preventDefault();
      this.#attach([...event.dataTransfer.files]);
    };
  }

  get isEditing() {
    return this.#setAside !== null;
  }

  get #draft() {
    return { files: this.#files, words: $("draft").value };
  }

  /** The draft's files and words, which leave the box. */
  take() {
    const draft = this.#draft;
    const next = this.#setAside ?? { files: [], words: "" };
    this.#setAside = null;
    this.#fill(next);
    return draft;
  }

  /** Put back a draft that was not answered, before anything that has been written since. */
  putBack({ files, words }) {
    const since = this.#draft;
    this.#fill({ files: [...files, ...since.files], words: [words, since.words].filter(Boolean).join("\n\n") });
  }

  edit(draft) {
    this.#setAside ??= this.#draft;
    this.#fill(draft);
  }

  cancelEdit() {
    if (this.isEditing) this.take();
  }

  #fill({ files, words }) {
    this.#files = files;
    $("draft").value = words;
    $("editing").hidden = !this.isEditing;
    this.#showFiles();
    this.#fit();
    $("draft").focus();
  }

  #fit() {
    $("draft").style.height = "auto";
    $("draft").style.height = `${$("draft").scrollHeight}px`;
  }

  #showFiles() {
    const remove = (file) => this.#fill({ ...this.#draft, files: this.#files.filter((other) => other !== file) });
    $("draft-files").replaceChildren(...this.#files.map((file) => fileView(file, () => remove(file))));
  }

  async #attach(chosen) {
    const placeholders = chosen.map((file) => ({ name: file.name, summary: "reading…" }));
    const notices = [];
    this.#fill({ ...this.#draft, files: [...this.#files, ...placeholders] });
    for (const [index, file] of chosen.entries()) {
      let read = [];
      try {
        const { parts, summary, notice } = await call("attach", { name: file.name, url: await this.#dataUrl(file) });
        read = split(parts).files.map(({ part }) => ({ name: file.name, summary, part }));
        notices.push(notice);
      } catch (error) {
        notices.push(explain(error));
      }
      const replaced = (files) => files.flatMap((other) => (other === placeholders[index] ? read : [other]));
      this.#files = replaced(this.#files);
      if (this.#setAside) this.#setAside.files = replaced(this.#setAside.files);
      this.#showFiles();
      this.#notify(notices.filter(Boolean).join("\n"));
    }
  }

  #dataUrl(file) {
    return new Promise((resolve, reject) => {
      const refuse = (reason) => reject(new Error(`${file.name} cannot be read: ${reason}`));
      if (file.size > this.#fileLimit) return refuse(`it is over the limit of ${this.#fileLimit >> 20} MiB.`);
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => refuse("it is a folder, or has gone. Drop the files themselves.");
      reader.readAsDataURL(file);
    });
  }
}
