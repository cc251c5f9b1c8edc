// The Markdown that models write, as DOM nodes. Text only ever becomes text nodes, so HTML in it
// shows as it was written. An image becomes a link, since loading it would tell its host what the
// model put into the URL.

const MOST_NESTING = 12;
const EMPHASIS = { "*": ["em"], "**": ["strong"], "***": ["em", "strong"], "~~": ["del"] };
const INLINE = new RegExp([
  /\\(?<escaped>[!-/:-@[-`{-~])/,
  /(?<ticks>`+)/,
  /!?\[(?<label>[^[\]\n]{0,999})\]\((?<target>(?:[^\s()]|\([^\s()]{0,99}\)){1,2000})\)/,
  /(?<url>https?:\/\/[^\s<>]{0,2000}[^\s<>.,;:!?)'"*_`])/,
  /(?<marks>\*+|_+|~~)/,
].map((part) => part.source).join("|"), "g");
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,99} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) /;

function wrap(tag, children) {
  const element = document.createElement(tag);
  for (const child of children) element.append(child);
  return element;
}

// Any other scheme, such as javascript:, stays the text that it was.
function link(source, target, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return source;
  return Object.assign(wrap("a", children), { href: target, title: target, target: "_blank", rel: "noreferrer" });
}

function inline(text) {
  const nodes = [];
  let openers = [];  // At most one for each kind of mark, so nesting and time stay bounded.
  const unclosedTicks = new Set();

  function codeSpan(ticks, start) {
    const closing = new RegExp(`(?<!\`)\`{${ticks.length}}(?!\`)`, "g");
    closing.lastIndex = start;
    const found = !unclosedTicks.has(ticks) && closing.exec(text);
    if (!found) unclosedTicks.add(ticks);
    nodes.push(found ? wrap("code", [text.slice(start, found.index)]) : ticks);
    return found ? closing.lastIndex : start;
  }

  function emphasis(marks, before, after) {
    const isWord = (character) => marks[0] === "_" && /[\p{L}\p{N}]/u.test(character);
    while (/\S/.test(before) && !isWord(after)) {
      const position = openers.findLastIndex((opener) => marks.startsWith(opener.marks));
      if (position < 0) break;
      const [opener] = openers.splice(position);
      const inner = nodes.splice(opener.at).slice(1);
      nodes.push(...opener.tags.reduce((children, tag) => [wrap(tag, children)], inner));
      marks = marks.slice(opener.marks.length);
    }
    const tags = EMPHASIS[marks.replaceAll("_", "*")];
    if (tags && /\S/.test(after) && !isWord(before)) {
      openers = [...openers.filter((opener) => opener.marks !== marks), { marks, tags, at: nodes.length }];
    }
    nodes.push(marks);
  }

  let done = 0;
  for (const pattern = new RegExp(INLINE); ; pattern.lastIndex = done) {
    const match = pattern.exec(text);
    nodes.push(text.slice(done, match?.index));
    if (!match) return nodes.filter(Boolean);
    done = pattern.lastIndex;
    const { escaped, ticks, label, target, url, marks } = match.groups;
    if (ticks) done = codeSpan(ticks, done);
    else if (marks) emphasis(marks, text.charAt(match.index - 1), text.charAt(done));
    else if (target) nodes.push(link(match[0], target, label ? inline(label) : [target]));
    else nodes.push(escaped ?? link(url, url, [url]));
  }
}

const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, columns) => line.slice(Math.min(columns, indentOf(line)));

// Each method that reads a block returns its element, or nothing if no such block starts here.
class BlockReader {
  constructor(lines, depth) {
    Object.assign(this, { lines, depth, at: 0 });
  }

  get line() { return this.lines[this.at]; }

  takeWhile(belongs) {
    const start = this.at;
    while (this.at < this.lines.length && belongs(this.line)) this.at++;
    return this.lines.slice(start, this.at);
  }

  readAll() {
    const blocks = [];
    while (this.takeWhile((line) => !line.trim()), this.at < this.lines.length) {
      blocks.push(this.code() ?? this.heading() ?? this.rule() ?? this.quote() ?? this.list() ?? this.table() ?? this.paragraph());
    }
    return blocks;
  }

  nested(tag, lines) {
    const isTooDeep = this.depth >= MOST_NESTING;
    return wrap(tag, isTooDeep ? [lines.join("\n")] : new BlockReader(lines, this.depth + 1).readAll());
  }

  // A fence that is still open, as while it streams, runs to the end.
  code() {
    const [, indent, fence] = FENCE.exec(this.line) ?? [];
    if (!fence) return null;
    this.at++;
    const lines = this.takeWhile((line) => !(line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim())));
    this.at++;
    return wrap("pre", [wrap("code", [lines.map((line) => dedent(line, indent.length)).join("\n")])]);
  }

  heading() {
    const [, level, text] = HEADING.exec(this.line) ?? [];
    if (!level) return null;
    this.at++;
    return wrap(`h${level.length}`, inline(text));
  }

  rule() {
    if (!RULE.test(this.line)) return null;
    this.at++;
    return wrap("hr", []);
  }

  quote() {
    const lines = this.takeWhile((line) => QUOTE.test(line));
    return lines.length > 0 ? this.nested("blockquote", lines.map((line) => line.replace(QUOTE, ""))) : null;
  }

  list() {
    const first = ITEM.exec(this.line);
    if (!first) return null;
    const list = first[2] ? Object.assign(wrap("ol", []), { start: first[2] }) : wrap("ul", []);
    for (let item = first; item && !item[2] === !first[2]; item = ITEM.exec(this.line ?? "")) {
      const [{ length: width }, { length: indent }] = item;
      const opening = this.lines[this.at++].slice(width);
      const rest = this.takeWhile((line) => !line.trim() || indentOf(line) > indent + 1);
      list.append(this.nested("li", [opening, ...rest.map((line) => dedent(line, width))]));
    }
    return list;
  }

  isAtTable() {
    const below = this.lines[this.at + 1] ?? "";
    return this.line.includes("|") && /^[ |:-]+$/.test(below) && below.includes("|") && below.includes("-");
  }

  table() {
    if (!this.isAtTable()) return null;
    const [head, , ...body] = this.takeWhile((line) => line.includes("|"));
    const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    const row = (tag, line) => wrap("tr", cells(line).map((cell) => wrap(tag, inline(cell.trim()))));
    return wrap("table", [row("th", head), ...body.map((line) => row("td", line))]);
  }

  paragraph() {
    const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));
    const first = this.lines[this.at++];
    const rest = this.takeWhile((line) => line.trim() && !startsBlock(line) && !this.isAtTable());
    return wrap("p", inline([first, ...rest].join("\n")));
  }
}

// Blocks that have not changed stay, so that a reader can select text while more arrives.
function showMarkdown(element, text) {
  const blocks = new BlockReader(text.split(/\r?\n/), 0).readAll();
  const shown = [...element.childNodes];
  const kept = shown.findIndex((node, index) => !node.isEqualNode(blocks[index] ?? null));
  for (const node of kept < 0 ? [] : shown.slice(kept)) node.remove();
  for (const block of blocks.slice(kept < 0 ? shown.length : kept)) element.append(block);
}
