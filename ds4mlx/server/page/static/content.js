// A user's message as its files and its words. The model reads the files first, and each text file in a fence.

const TEXT_FILE = /File: ([^\n]+)\n(`{3,})\n[^]*?\n\2\n\n/y;

const textPart = (text) => ({ type: "text", text });

/** The files in a message's content, each as {name, part}, and the words after them. */
export function split(content) {
  const files = [];
  let words = "";
  for (const part of Array.isArray(content) ? content : [textPart(content ?? "")]) {
    if (typeof part.text !== "string") {
      files.push({ name: "Image", part });
      continue;
    }
    let end = (TEXT_FILE.lastIndex = 0);
    for (let match = TEXT_FILE.exec(part.text); match; match = TEXT_FILE.exec(part.text)) {
      files.push({ name: match[1], part: textPart(match[0]) });
      end = TEXT_FILE.lastIndex;
    }
    words += part.text.slice(end);
  }
  return { files, words };
}

/** The content that the terminal would make of the same files and words: a string, unless there are images. */
export function join({ files, words }) {
  const parts = [];
  for (const part of [...files.map((file) => file.part), textPart(words)]) {
    if (part.text && parts.at(-1)?.text) parts.push(textPart(parts.pop().text + part.text));
    else if (part.text !== "") parts.push(part);
  }
  return parts.every((part) => part.text) ? parts[0].text : parts;
}
