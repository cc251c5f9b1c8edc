// The conversation. It lives in this page alone, and is sent whole with each message.

let messages = [];
let replying = null;  // The AbortController of the reply that is under way.

async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done;) {
    const events = (rest + piece.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event.startsWith("data: {")) yield JSON.parse(event.slice("data: ".length));
    }
  }
}

// A model without a chat template can still continue the last message.
async function startReply(conversation, signal) {
  const settings = { model: byId("models").value, stream: true, stream_options: { include_usage: true }, max_tokens: -1 };
  const post = (path, body) => call(path, { method: "POST", body: JSON.stringify({ ...settings, ...body }), signal });
  try {
    return await post("v1/chat/completions", { messages: conversation });
  } catch (error) {
    if (!error.message.includes("but not chat")) throw error;
    return post("v1/completions", { prompt: conversation.at(-1).content });
  }
}

// An assistant's message, and its place on the page.
class Reply {
  message = { role: "assistant", content: "", reasoning_content: "" };
  reasoning = make("div", "reasoning");
  details = Object.assign(make("details", "", make("summary", "", "Reasoning"), this.reasoning), { hidden: true, open: true });
  answer = make("div", "answer");
  element = make("div", "reply", this.details, this.answer);
  frame = 0;

  get isEmpty() { return !this.message.content && !this.message.reasoning_content; }

  add(reasoning, text) {
    if (text && !this.message.content) this.details.open = false;
    this.message.reasoning_content += reasoning;
    this.message.content += text;
    this.frame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    cancelAnimationFrame(this.frame);
    this.frame = 0;
    const log = byId("conversation");
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    this.details.hidden = !this.message.reasoning_content;
    showMarkdown(this.reasoning, this.message.reasoning_content);
    showMarkdown(this.answer, this.message.content);
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  }
}

// Returns a line about the finished reply.
async function readReply(conversation, reply, signal) {
  const start = performance.now();
  let ending = "";
  for await (const { error, choices, usage } of readEvents(await startReply(conversation, signal))) {
    if (error) throw new Error(error.message);
    for (const { delta, text, finish_reason: reason } of choices) {
      reply.add(delta?.reasoning_content ?? "", delta?.content ?? text ?? "");
      if (reason === "length") ending = ", cut off by a full context";
    }
    const seconds = ((performance.now() - start) / 1000).toFixed(1);
    if (usage) return `${usage.prompt_tokens} tokens in and ${usage.completion_tokens} out, in ${seconds} s${ending}`;
  }
  throw new Error("The connection closed before the reply ended.");
}

function setReplying(controller) {
  replying = controller;
  byId("send").hidden = byId("clear").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  byId("conversation").ariaBusy = Boolean(controller);
}

async function send(content) {
  const question = { role: "user", content };
  const [bubble, reply] = [make("div", "question", content), new Reply()];
  byId("conversation").append(bubble, reply.element);
  byId("conversation").scrollTop = byId("conversation").scrollHeight;
  byId("prompt").value = "";
  show("summary", "");
  setReplying(new AbortController());
  const { signal } = replying;
  const summary = await readReply([...messages, question], reply, signal)
    .catch((error) => (signal.aborted ? "Stopped." : error.message));
  reply.draw();
  if (reply.isEmpty) {
    // The message goes back into the box, to be changed or sent again.
    bubble.remove();
    reply.element.remove();
    byId("prompt").value ||= content;
  } else {
    messages.push(question, reply.message);
  }
  show("summary", summary);
  setReplying(null);
}

byId("ask").onsubmit = (event) => {
  event.preventDefault();
  if (!replying) send(byId("prompt").value);
};

byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
};

byId("stop").onclick = () => replying?.abort();

byId("clear").onclick = () => {
  messages = [];
  for (const id of ["conversation", "summary"]) show(id, "");
};
