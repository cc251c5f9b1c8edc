#include "coordinator/text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "coordinator/text/jinja/budget.h"
#include "coordinator/text/jinja/strings.h"
#include "coordinator/text/utf8.h"

namespace yoke::jinja {
namespace {

using Kind = Lexeme::Kind;

constexpr size_t kMaxSourceBytes = size_t{1} << 20;
constexpr size_t kMaxNameBytes = 256;
bool IsAsciiDigit(char32_t code) { return code >= '0' && code <= '9'; }
bool IsDigitOrSpacer(char32_t code) { return IsAsciiDigit(code) || code == '_'; }
bool IsNameCharacter(char32_t code) { return IsLetter(code) || IsDigitOrSpacer(code); }

bool Consume(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

// Consumes `mark` and the digits after it, if there are any.
bool ConsumeDigitsAfter(std::string_view& text, std::string_view mark) {
  std::string_view rest = text;
  if (!Consume(rest, mark) || rest.empty() || !IsAsciiDigit(rest[0])) return false;
  text = TrimStart(rest, IsDigitOrSpacer);
  return true;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Lexeme> Run() {
    while (!rest_.empty()) {
      ReadText(FindTag());
      if (!rest_.empty()) ReadTag();
    }
    Emit(Kind::kEnd, "");
    return std::move(lexemes_);
  }

 private:
  size_t offset() const { return source_.size() - rest_.size(); }

  void Emit(Kind kind, std::string_view text) {
    lexemes_.push_back({kind, std::string(text), line_});
  }

  // Moves on to `rest`, which is a suffix of the source.
  void AdvanceTo(std::string_view rest) {
    line_ +=
        static_cast<int>(std::ranges::count(rest_.substr(0, rest_.size() - rest.size()), '\n'));
    rest_ = rest;
  }

  // Emits all that lies before `rest`.
  void EmitUpTo(std::string_view rest, Kind kind) {
    Emit(kind, rest_.substr(0, rest_.size() - rest.size()));
    AdvanceTo(rest);
  }

  size_t FindTag() const {
    for (size_t at = rest_.find('{'); at < rest_.size() - 1; at = rest_.find('{', at + 1)) {
      if (rest_[at + 1] == '{' || rest_[at + 1] == '%' || rest_[at + 1] == '#') return at;
    }
    return rest_.size();
  }

  // Reads the `size` bytes before a tag or the end.
  void ReadText(size_t size) {
    std::string_view text = rest_.substr(0, size);
    const std::string_view tag = rest_.substr(size);
    const char sign = tag.size() > 2 ? tag[2] : ' ';
    if (sign == '-') {
      text = TrimEnd(text, IsSpace);
    } else if (sign != '+' && !tag.empty() && tag[1] != '{') {
      const size_t line_start = text.rfind('\n') + 1;
      const bool own_line = line_start > 0 || offset() == 0 || source_[offset() - 1] == '\n';
      if (own_line && TrimStart(text.substr(line_start), IsSpace).empty()) {
        text = text.substr(0, line_start);
      }
    }
    if (!text.empty()) Emit(Kind::kText, text);
    AdvanceTo(tag);
  }

  static std::string_view AfterOpener(std::string_view tag) {
    tag.remove_prefix(2);
    if (!Consume(tag, "-")) Consume(tag, "+");
    return tag;
  }

  // If `text` starts with `closer`, what follows it and the white space that it trims.
  static std::optional<std::string_view> AfterCloser(std::string_view text, std::string_view closer,
                                                     bool trims_newline) {
    const bool trims_all = Consume(text, "-");
    const bool keeps = !trims_all && closer != "}}" && Consume(text, "+");
    if (!Consume(text, closer)) return std::nullopt;
    if (trims_all) return TrimStart(text, IsSpace);
    if (trims_newline && !keeps) Consume(text, "\n");
    return text;
  }

  // If `tag` is `{% word %}`, what follows it.
  static std::optional<std::string_view> AfterBareTag(std::string_view tag, std::string_view word,
                                                      bool trims_newline) {
    if (!tag.starts_with("{%")) return std::nullopt;
    tag = TrimStart(AfterOpener(tag), IsSpace);
    if (!Consume(tag, word)) return std::nullopt;
    return AfterCloser(TrimStart(tag, IsSpace), "%}", trims_newline);
  }

  void ReadTag() {
    if (rest_.starts_with("{#")) return SkipComment();
    if (const auto body = AfterBareTag(rest_, "raw", /*trims_newline=*/false))
      return ReadRaw(*body);
    const bool block = rest_.starts_with("{%");
    const std::string_view closer = block ? "%}" : "}}";
    const int first_line = line_;
    Emit(Kind::kSymbol, rest_.substr(0, 2));
    AdvanceTo(AfterOpener(rest_));
    for (brackets_ = 0;; ReadLexeme()) {
      AdvanceTo(TrimStart(rest_, IsSpace));
      if (rest_.empty()) Fail({"a tag is never closed with ", closer}, first_line);
      if (const auto after = AfterCloser(rest_, closer, block); after && brackets_ == 0) {
        Emit(Kind::kSymbol, closer);
        return AdvanceTo(*after);
      }
    }
  }

  void SkipComment() {
    const std::string_view body = AfterOpener(rest_);
    size_t end = body.find("#}");
    if (end == std::string_view::npos) Fail({"a comment is never closed"}, line_);
    if (end > 0 && (body[end - 1] == '-' || body[end - 1] == '+')) --end;
    AdvanceTo(AfterCloser(body.substr(end), "#}", /*trims_newline=*/true).value_or(""));
  }

  void ReadRaw(std::string_view body) {
    AdvanceTo(body);
    for (size_t at = body.find("{%"); at != std::string_view::npos; at = body.find("{%", at + 1)) {
      if (const auto after = AfterBareTag(body.substr(at), "endraw", /*trims_newline=*/true)) {
        ReadText(at);
        return AdvanceTo(*after);
      }
    }
    Fail({"a raw block is never closed"}, line_);
  }

  void ReadLexeme() {
    const char32_t first = FirstCharacter(rest_).code;
    if (first == '"' || first == '\'') return ReadString();
    if (IsAsciiDigit(first)) return ReadNumber();
    if (!IsNameCharacter(first)) return ReadSymbol();
    EmitUpTo(TrimStart(rest_, IsNameCharacter), Kind::kName);
    if (lexemes_.back().text.size() > kMaxNameBytes) Fail({"a name is too long"}, line_);
  }

  void ReadSymbol() {
    for (const std::string_view pair : {"//", "**", "==", "!=", "<=", ">="}) {
      if (rest_.starts_with(pair)) return EmitUpTo(rest_.substr(2), Kind::kSymbol);
    }
    const size_t index = std::string_view("([{)]}+-*/%~<>=.,:|").find(rest_[0]);
    if (index == std::string_view::npos) {
      Fail({"unexpected '", rest_.substr(0, FirstCharacter(rest_).size), "'"}, line_);
    }
    if (index < 6) brackets_ += index < 3 ? 1 : -1;
    if (brackets_ < 0) Fail({"unexpected '", rest_.substr(0, 1), "'"}, line_);
    EmitUpTo(rest_.substr(1), Kind::kSymbol);
  }

  void ReadNumber() {
    std::string_view rest = TrimStart(rest_, IsDigitOrSpacer);
    const size_t after_integer = rest.size();
    // In `pairs.0.1` the numbers are indices.
    if (source_[offset() - 1] != '.') {
      ConsumeDigitsAfter(rest, ".");
      for (const std::string_view mark : {"e", "e+", "e-", "E", "E+", "E-"}) {
        if (ConsumeDigitsAfter(rest, mark)) break;
      }
    }
    EmitUpTo(rest, rest.size() == after_integer ? Kind::kInteger : Kind::kFloat);
    std::erase(lexemes_.back().text, '_');
  }

  void ReadString() {
    const std::string_view quote = rest_.substr(0, 1);
    std::string_view rest = rest_.substr(1);
    std::string text;
    while (!Consume(rest, quote)) {
      if (rest.size() < 2) Fail({"a string is never closed"}, line_);
      if (Consume(rest, "\\")) {
        ReadEscape(rest, text);
      } else {
        text += rest[0];
        rest.remove_prefix(1);
      }
    }
    Emit(Kind::kString, text);
    AdvanceTo(rest);
  }

  // `rest` starts after the backslash. An unknown escape stands for itself.
  void ReadEscape(std::string_view& rest, std::string& text) const {
    static constexpr std::string_view kNames = "\\'\"abfnrtv";
    static constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    if (Consume(rest, "\n")) return;
    if (const size_t index = kNames.find(rest[0]); index != std::string_view::npos) {
      text += kMeanings[index];
      return rest.remove_prefix(1);
    }
    const size_t hex_digits = Consume(rest, "x")   ? 2
                              : Consume(rest, "u") ? 4
                              : Consume(rest, "U") ? 8
                                                   : 0;
    const std::string_view digits = rest.substr(0, hex_digits > 0 ? hex_digits : 3);
    uint32_t code = 0;
    const char* end =
        std::from_chars(digits.data(), digits.data() + digits.size(), code, hex_digits > 0 ? 16 : 8)
            .ptr;
    const size_t size = end - digits.data();
    if (size < hex_digits || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
      Fail({"a string has an invalid escape"}, line_);
    }
    AppendUtf8(size == 0 ? U'\\' : code, text);
    rest.remove_prefix(size);
  }

  std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  int brackets_ = 0;  // Open in this tag, within which `}}` closes two dicts.
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> Lex(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    Fail({"it has ", std::to_string(source.size()), " bytes, and the most allowed is ",
          std::to_string(kMaxSourceBytes)});
  }
  std::string text = Replace(Replace(ToValidUtf8(source), "\r\n", "\n", -1), "\r", "\n", -1);
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).Run();
}

}  // namespace yoke::jinja
