#include "coordinator/chat/tagged_calls.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/strings/ascii.h"
#include "coordinator/chat/json_calls.h"

namespace yoke {
namespace {

using enum Tag::Kind;

// Follows whether the last line of a text has opened a quotation, as a string literal does.
class OpenQuote {
 public:
  void Push(std::string_view text) {
    for (const char byte : text) {
      const char before = std::exchange(last_byte_, byte);
      if (byte == '\n' || (byte == quote_ && before != '\\')) {
        quote_ = 0;
      } else if (quote_ == 0 &&
                 (byte == '"' || byte == '`' || (byte == '\'' && !absl::ascii_isalnum(before)))) {
        quote_ = byte;
      }
    }
  }

  bool is_open() const { return quote_ != 0; }

 private:
  char quote_ = 0;
  char last_byte_ = 0;
};

// Nothing is escaped in a value, and models leave closing tags out. So a tag in a value ends it
// only if the rest of a call follows, and if it does not close something that the value has opened.
class ValueReader {
 public:
  ValueReader(const TagSyntax& syntax, const std::string& name, bool is_padded)
      : syntax_(syntax),
        named_closer_("</" + name + ">"),
        is_padded_(is_padded),
        at_line_start_(is_padded) {}

  // Returns kComplete once it has removed the value and its closing tags from `text`.
  Progress Read(std::string_view& text, ReplyEnd end, ArgumentWriter& arguments) {
    const bool turn_ended = end == ReplyEnd::kTurnEnded;
    while (true) {
      // A line break waits, since it may belong to the tag after it.
      std::string_view plain = text.substr(0, text.find('<'));
      const bool has_tag = plain.size() < text.size();
      const bool has_line_break = plain.ends_with('\n');
      if (has_line_break) plain.remove_suffix(1);
      PassOn(plain.size(), text, arguments);
      if (!has_tag && !turn_ended) return Progress::kOpen;
      // A turn that ends within quotes was ended by a token that the model meant to spell out.
      if (!has_tag)
        return quote_.is_open() && !has_line_break ? Progress::kBroken : Progress::kComplete;

      Cursor in(text, turn_ended);
      in.Advance(has_line_break ? 1 : 0);
      Nesting nesting = nesting_;
      const Verdict verdict = EndsValue(in, has_line_break || at_line_start_, arguments, nesting);
      if (in.undecided() && !(end == ReplyEnd::kCutOff && verdict == Verdict::kClosed))
        return Progress::kOpen;
      nesting_ = nesting;
      if (verdict != Verdict::kText) {
        const bool is_closed = in.position() > 1;
        if (has_line_break && is_closed && !syntax_.pads_values) arguments.Append("\n");
        text = in.Rest();
        return Progress::kComplete;
      }
      PassOn(in.position(), text, arguments);
    }
  }

 private:
  enum class Verdict : uint8_t {
    kText,
    kEnds,
    kClosed,  // It ends with all the tags that it should, so a cut after them leaves it whole.
  };

  // What the value's own text has opened.
  struct Nesting {
    int calls = 0;
    int parameters = 0;  // Outside those calls.
  };

  void PassOn(size_t bytes, std::string_view& text, ArgumentWriter& arguments) {
    if (bytes > 0) at_line_start_ = false;
    quote_.Push(text.substr(0, bytes));
    arguments.Append(text.substr(0, bytes));
    text.remove_prefix(bytes);
  }

  // `in` is at a '<'. It stops after the parameter's closing tags if the value ends, and otherwise
  // after what is now known to be part of the value.
  Verdict EndsValue(Cursor& in, bool at_line_start, const ArgumentWriter& arguments,
                    Nesting& nesting) const {
    const size_t start = in.position();
    const bool is_outermost = nesting.calls == 0 && nesting.parameters == 0;
    const bool closed = syntax_.Read(in, kParameterEnd) || (is_outermost && TakeNamedCloser(in));
    while (closed && is_outermost && syntax_.Read(in, kParameterEnd)) continue;
    if (closed && is_outermost && (at_line_start || !syntax_.pads_values)) {
      SkipTextBeforeParameter(in, arguments);
    }
    const size_t value_end = in.position();
    Verdict verdict = EndsCall(in, closed, at_line_start || !is_padded_, nesting);
    if (verdict == Verdict::kText && in.position() == value_end && nesting.calls == 0 &&
        StartsParameter(in, closed, at_line_start, arguments, nesting)) {
      verdict = Verdict::kEnds;
    }
    if (verdict != Verdict::kText) {
      in.Rewind(value_end);
    } else if (in.position() == start) {
      nesting.calls += OpenTaggedCall(in, syntax_) ? 1 : 0;
      if (in.position() == start) in.Advance();
    }
    return verdict;
  }

  bool TakeNamedCloser(Cursor& in) const {
    const size_t start = in.position();
    const std::optional<Tag> next = in.Take(named_closer_) ? PeekTag(in) : std::nullopt;
    if (next && (next->kind == kParameter || next->kind == kCallEnd)) return true;
    in.Rewind(start);
    return false;
  }

  // Models leave a word between two parameters. The other reading, that the value quotes its
  // closing tag and also lacks the real one, takes two slips.
  void SkipTextBeforeParameter(Cursor& in, const ArgumentWriter& arguments) const {
    const size_t start = in.position();
    const std::optional<Tag> next = in.SkipToAnyOf("<") ? PeekTag(in) : std::nullopt;
    const bool is_parameter = next && next->kind == kParameter && !arguments.Has(next->name) &&
                              arguments.schema().Names(next->name) &&
                              !IsQuotedParameter(in, arguments);
    if (!is_parameter) in.Rewind(start);
  }

  // Reads the closing tags of a call and its block, and says whether they are this call's.
  Verdict EndsCall(Cursor& in, bool closed, bool stands_apart, Nesting& nesting) const {
    const bool call_ends = syntax_.Read(in, kCallEnd).has_value();
    const bool block_ends = syntax_.Read(in, kBlockEnd).has_value();
    if (!closed && !call_ends && !block_ends) return Verdict::kText;
    const bool is_whole = closed && call_ends && stands_apart && nesting.calls == 0;
    const Verdict ends = is_whole ? Verdict::kClosed : Verdict::kEnds;
    const std::optional<Tag> next = PeekTag(in);
    if (!next && in.ran_out()) return ends;  // The turn ends here.
    if (!call_ends && !block_ends) return Verdict::kText;
    const bool call_follows = next && (next->kind == kBlock || next->kind == kCall);
    if (nesting.calls > 0) {
      // The value may have opened a call that it never closes.
      if (call_follows && !ValueClosesLater(in, /*past_calls=*/true)) return ends;
      --nesting.calls;
      return Verdict::kText;
    }
    if (call_follows || (is_whole && next)) return ends;
    const bool may_end =
        (closed || (call_ends && block_ends)) && (stands_apart || in.SeesLineEnd());
    return may_end && !ValueClosesLater(in, /*past_calls=*/false) ? ends : Verdict::kText;
  }

  // Whether a parameter's closing tag follows that belongs to no later call.
  bool ValueClosesLater(Cursor& in, bool past_calls) const {
    const size_t start = in.position();
    bool closes = false;
    for (int calls = 0; !closes && (past_calls || calls == 0) && in.SkipToAnyOf("<");) {
      const std::optional<Tag> tag = syntax_.Read(in);
      if (!tag) {
        in.Advance();
      } else if (tag->kind == kCall || tag->kind == kCallEnd) {
        calls = std::max(0, calls + (tag->kind == kCall ? 1 : -1));
      } else if (tag->kind == kParameterEnd && calls == 0) {
        closes = PeekTag(in).has_value() || (past_calls && in.SeesEnd());
      }
    }
    in.Rewind(start);
    return closes;
  }

  // `in` is at a parameter that no closing tag precedes. It is part of this value if what follows
  // its own closing tag cannot follow a real one.
  bool IsQuotedParameter(Cursor& in, const ArgumentWriter& arguments) const {
    const size_t start = in.position();
    const std::string name = syntax_.Read(in)->name;
    std::optional<bool> is_quoted;
    while (!is_quoted && in.SkipToAnyOf("<")) {
      const std::optional<Tag> tag = syntax_.Read(in);
      if (!tag) {
        in.Advance();
      } else if (tag->kind == kParameterEnd) {
        const std::optional<Tag> next = PeekTag(in);
        if (!next || next->kind == kParameterEnd) is_quoted = next || !in.ran_out();
      } else if (tag->kind == kParameter) {
        if (tag->name == name || arguments.Has(tag->name)) is_quoted = true;
      } else {
        is_quoted = false;
      }
    }
    in.Rewind(start);
    return is_quoted.value_or(false);
  }

  bool StartsParameter(Cursor& in, bool closed, bool at_line_start, const ArgumentWriter& arguments,
                       Nesting& nesting) const {
    if (closed && nesting.parameters > 0) {
      --nesting.parameters;
      return false;
    }
    const std::optional<Tag> next = PeekTag(in);
    if (!next || next->kind != kParameter) return false;
    const bool is_new = !arguments.Has(next->name);
    if (closed) return is_new;
    if (!at_line_start && syntax_.pads_values) return false;
    const ToolSchema& schema = arguments.schema();
    if (is_new && nesting.parameters == 0 && (schema.Names(next->name) || !schema.NamesAny()) &&
        !IsQuotedParameter(in, arguments)) {
      return true;
    }
    ++nesting.parameters;
    return false;
  }

  std::optional<Tag> PeekTag(Cursor& in) const {
    const size_t start = in.position();
    std::optional<Tag> tag = syntax_.Read(in);
    in.Rewind(start);
    return tag;
  }

  const TagSyntax& syntax_;
  const std::string named_closer_;  // As in XML, which Qwen's models slip into.
  const bool is_padded_;            // Whether this value began on a line of its own.
  bool at_line_start_;
  Nesting nesting_;
  OpenQuote quote_;
};

class ParameterReader final : public CallReader {
 public:
  explicit ParameterReader(const TagSyntax& syntax) : syntax_(syntax) {}

  // Leaves the call's closing tags in `text`.
  Progress Read(std::string_view& text, ReplyEnd end, ArgumentWriter& arguments) override {
    while (true) {
      if (value_) {
        const Progress progress = value_->Read(text, end, arguments);
        if (progress != Progress::kComplete) return progress;
        arguments.End();
        value_.reset();
      }
      Cursor in(text, end == ReplyEnd::kTurnEnded);
      const std::optional<Tag> tag = syntax_.Read(in, kParameter);
      const bool is_padded = tag && syntax_.pads_values && in.Peek() == '\n';
      if (in.undecided()) return Progress::kOpen;
      // A turn that ends inside a parameter's tag lacks more than closing tags.
      if (!tag)
        return in.ran_out() && IsInOpeningTag(text) ? Progress::kBroken : Progress::kComplete;
      text = in.Rest().substr(is_padded ? 1 : 0);
      arguments.Begin(tag->name, tag->form);
      value_.emplace(syntax_, tag->name, is_padded);
    }
  }

 private:
  static bool IsInOpeningTag(std::string_view text) {
    const std::string_view tag = WithoutFirstSpaces(text);
    return tag.size() > 1 && !tag.starts_with("</");
  }

  const TagSyntax& syntax_;
  std::optional<ValueReader> value_;
};

}  // namespace

std::optional<Tag> TagSyntax::Read(Cursor& in) const {
  const size_t start = in.position();
  std::optional<Tag> tag = lex(in);
  if (!tag) in.Rewind(start);
  return tag;
}

std::optional<Tag> TagSyntax::Read(Cursor& in, Tag::Kind kind) const {
  const size_t start = in.position();
  if (std::optional<Tag> tag = lex(in); tag && tag->kind == kind) return tag;
  in.Rewind(start);
  return std::nullopt;
}

std::optional<std::string> ReadTagName(Cursor& in, std::string_view before,
                                       std::string_view after) {
  const size_t tag_start = in.position();
  if (!in.Take(before)) return std::nullopt;
  const size_t start = in.position();
  in.SkipToAnyOf("<>\"\n");
  std::string name(in.Since(start));
  if (!name.empty() && in.Take(after)) return name;
  in.Rewind(tag_start);
  return std::nullopt;
}

std::optional<OpenedCall> OpenTaggedCall(Cursor& in, const TagSyntax& syntax) {
  const size_t start = in.position();
  const bool is_in_block = syntax.Read(in, kBlock).has_value();
  if (is_in_block) {
    const size_t body = in.position();
    for (const char* wrapping : {"```", "json", "["}) in.Take(wrapping);
    if (in.Sees("{")) return OpenJsonCall(in, syntax.block_end);
    in.Rewind(body);
  }
  if (const std::optional<Tag> call = syntax.Read(in, kCall)) {
    if (in.Take("{")) return OpenedCall{call->name, MakeJsonArgumentsReader(syntax.call_end)};
    // Prose may mention the tag, so the rest of a call must follow it.
    const size_t body = in.position();
    const std::optional<Tag> next = syntax.Read(in);
    in.Rewind(body);
    if (next ? next->kind == kParameter || next->closes() : is_in_block && in.ran_out()) {
      return OpenedCall{call->name, std::make_unique<ParameterReader>(syntax)};
    }
  }
  in.Rewind(start);
  return std::nullopt;
}

}  // namespace yoke
