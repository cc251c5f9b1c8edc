#include "coordinator/text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>
#include <optional>

namespace yoke::jinja {
namespace {

struct Infix {
  std::string_view symbol;
  Operator op;
  int precedence;  // Higher binds tighter.
};

constexpr int kComparing = 0;
constexpr int kTightest = 4;
constexpr Infix kInfixes[] = {
    {"==", Operator::kEqual, kComparing},
    {"!=", Operator::kNotEqual, kComparing},
    {"<", Operator::kLess, kComparing},
    {"<=", Operator::kLessOrEqual, kComparing},
    {">", Operator::kGreater, kComparing},
    {">=", Operator::kGreaterOrEqual, kComparing},
    {"in", Operator::kIn, kComparing},
    {"not", Operator::kNotIn, kComparing},
    {"+", Operator::kAdd, 1},
    {"-", Operator::kSubtract, 1},
    {"~", Operator::kConcatenate, 2},
    {"*", Operator::kMultiply, 3},
    {"/", Operator::kDivide, 3},
    {"//", Operator::kFloorDivide, 3},
    {"%", Operator::kModulo, 3},
    {"**", Operator::kPower, kTightest},
};

std::optional<Operator> AcceptInfix(ExpressionParser& parser, int precedence) {
  for (const Infix& infix : kInfixes) {
    if (infix.precedence != precedence || !parser.Accept(infix.symbol)) continue;
    if (infix.op == Operator::kNotIn) parser.Expect("in");
    return infix.op;
  }
  return std::nullopt;
}

[[noreturn]] void FailTooDeep(int line) {
  Fail({"the syntax is nested more than ", std::to_string(kMaxNesting), " levels deep"}, line);
}

template <typename Number>
Number NumberOf(const Lexeme& lexeme) {
  const std::string& text = lexeme.text;
  Number number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc()) {
    Fail({"the number ", text, " is out of range"}, lexeme.line);
  }
  return number;
}

}  // namespace

Expression Constant(Value value) { return {.constant = std::move(value)}; }

ExpressionParser::Level::Level(ExpressionParser& parser) : depth_(parser.depth_) {
  if (++depth_ > kMaxNesting) FailTooDeep(parser.Peek().line);
}

const Lexeme& ExpressionParser::Peek(size_t ahead) const {
  return rest_[std::min(ahead, rest_.size() - 1)];
}

const Lexeme& ExpressionParser::Next() {
  const Lexeme& next = rest_.front();
  if (rest_.size() > 1) rest_ = rest_.subspan(1);
  return next;
}

bool ExpressionParser::At(std::string_view word, size_t ahead) const {
  const Lexeme& next = Peek(ahead);
  return (next.kind == Lexeme::Kind::kSymbol || next.kind == Lexeme::Kind::kName) &&
         next.text == word;
}

bool ExpressionParser::Accept(std::string_view word) {
  if (!At(word)) return false;
  Next();
  return true;
}

void ExpressionParser::Expect(std::string_view word) {
  if (!Accept(word)) Unexpected("'" + std::string(word) + "'");
}

std::string ExpressionParser::ExpectName() {
  if (Peek().kind != Lexeme::Kind::kName) Unexpected("a name");
  return Next().text;
}

void ExpressionParser::Unexpected(std::string_view expected) const {
  const Lexeme& next = Peek();
  const bool ended = next.kind == Lexeme::Kind::kEnd;
  Fail({"expected ", expected, ", but found ", ended ? "the end" : "'" + next.text + "'"},
       next.line);
}

Expression ExpressionParser::Make(Kind kind, std::vector<Expression> operands,
                                  std::string name) const {
  Expression made{.kind = kind, .operands = std::move(operands), .name = std::move(name)};
  for (const Expression& operand : made.operands) {
    made.nesting = std::max(made.nesting, operand.nesting + 1);
  }
  if (made.nesting > kMaxNesting) FailTooDeep(Peek().line);
  return made;
}

template <typename... Operands>
Expression ExpressionParser::Combine(Kind kind, Operands... operands) const {
  std::vector<Expression> list;
  (list.push_back(std::move(operands)), ...);
  return Make(kind, std::move(list));
}

Expression ExpressionParser::Invoke(Kind kind, Expression subject,
                                    std::vector<Expression> arguments, std::string name) const {
  arguments.insert(arguments.begin(), std::move(subject));
  return Make(kind, std::move(arguments), std::move(name));
}

// `parse(list)` appends one element.
template <typename Parser>
std::vector<Expression> ExpressionParser::ParseListUntil(std::string_view closer,
                                                         const Parser& parse) {
  std::vector<Expression> list;
  while (!At(closer)) {
    parse(list);
    if (!Accept(",")) break;
  }
  Expect(closer);
  return list;
}

template <typename Parser>
Expression ExpressionParser::ParseBareTuple(const Parser& parse) {
  Expression first = parse();
  if (!At(",")) return first;
  std::vector<Expression> items;
  items.push_back(std::move(first));
  while (Accept(",") && !At(")") && !At("}}") && !At("%}") && !At("in")) items.push_back(parse());
  return Make(Kind::kTuple, std::move(items));
}

Expression ExpressionParser::ParseTuple(bool allow_conditional) {
  return ParseBareTuple([&] { return allow_conditional ? ParseExpression() : ParseOr(); });
}

Expression ExpressionParser::ParseTarget() {
  const Level level(*this);
  return ParseBareTuple([&] {
    if (Accept("(")) {
      Expression inner = ParseTarget();
      Expect(")");
      return inner;
    }
    Expression variable = Make(Kind::kVariable, {}, ExpectName());
    if (!Accept(".")) return variable;
    return Invoke(Kind::kAttribute, std::move(variable), {}, ExpectName());
  });
}

Expression ExpressionParser::ParseExpression() {
  const Level level(*this);
  Expression value = ParseOr();
  while (Accept("if")) {
    Expression condition = ParseOr();
    Expression otherwise = Accept("else") ? ParseExpression() : Constant({});
    value =
        Combine(Kind::kConditional, std::move(value), std::move(condition), std::move(otherwise));
  }
  return value;
}

Expression ExpressionParser::ParseOr() {
  Expression left = ParseAnd();
  while (Accept("or")) left = Combine(Kind::kOr, std::move(left), ParseAnd());
  return left;
}

Expression ExpressionParser::ParseAnd() {
  Expression left = ParseNot();
  while (Accept("and")) left = Combine(Kind::kAnd, std::move(left), ParseNot());
  return left;
}

Expression ExpressionParser::ParseNot() {
  if (!Accept("not")) return ParseOperation(kComparing);
  const Level level(*this);
  return Combine(Kind::kNot, ParseNot());
}

// A run of operators of one precedence is one node, so a long sum is not a deep tree.
Expression ExpressionParser::ParseOperation(int precedence) {
  if (precedence > kTightest) return ParseFiltersAndTests(ParseSigned());
  std::vector<Expression> operands;
  std::vector<Operator> operators;
  operands.push_back(ParseOperation(precedence + 1));
  while (const std::optional<Operator> op = AcceptInfix(*this, precedence)) {
    operators.push_back(*op);
    operands.push_back(ParseOperation(precedence + 1));
  }
  if (operators.empty()) return std::move(operands.front());
  Expression run =
      Make(precedence == kComparing ? Kind::kComparison : Kind::kOperation, std::move(operands));
  run.operators = std::move(operators);
  return run;
}

Expression ExpressionParser::ParseSigned() {
  const bool negative = Accept("-");
  if (!negative && !Accept("+")) return ParsePostfix(ParsePrimary());
  const Level level(*this);
  return Combine(negative ? Kind::kNegative : Kind::kPositive, ParseSigned());
}

Expression ExpressionParser::ParsePrimary() {
  if (Accept("(")) {
    Expression inner = At(")") ? Make(Kind::kTuple, {}) : ParseTuple();
    Expect(")");
    return inner;
  }
  if (Accept("[")) {
    return Make(Kind::kList,
                ParseListUntil("]", [&](auto& list) { list.push_back(ParseExpression()); }));
  }
  if (Accept("{")) {
    return Make(Kind::kDict, ParseListUntil("}", [&](auto& list) {
                  list.push_back(ParseExpression());
                  Expect(":");
                  list.push_back(ParseExpression());
                }));
  }
  return ParseLiteral();
}

Expression ExpressionParser::ParseLiteral() {
  if (Accept("true") || Accept("True")) return Constant(Value::Boolean(true));
  if (Accept("false") || Accept("False")) return Constant(Value::Boolean(false));
  if (Accept("none") || Accept("None")) return Constant(Value::None());
  switch (Peek().kind) {
    case Lexeme::Kind::kName:
      return Make(Kind::kVariable, {}, Next().text);
    case Lexeme::Kind::kInteger:
      return Constant(Value::Integer(NumberOf<int64_t>(Next())));
    case Lexeme::Kind::kFloat:
      return Constant(Value::Float(NumberOf<double>(Next())));
    case Lexeme::Kind::kString: {
      std::string text;
      while (Peek().kind == Lexeme::Kind::kString) text += Next().text;
      return Constant(Value::String(std::move(text)));
    }
    default:
      Unexpected("an expression");
  }
}

Expression ExpressionParser::ParsePostfix(Expression subject) {
  while (true) {
    if (Accept("[")) {
      subject = ParseSubscript(std::move(subject));
    } else if (Accept("(")) {
      subject = Invoke(Kind::kCall, std::move(subject), ParseArguments());
    } else if (!Accept(".")) {
      return subject;
    } else if (Peek().kind == Lexeme::Kind::kInteger) {
      subject = Combine(Kind::kItem, std::move(subject), ParseLiteral());
    } else {
      subject = Invoke(Kind::kAttribute, std::move(subject), {}, ExpectName());
    }
  }
}

Expression ExpressionParser::ParseSubscript(Expression subject) {
  const auto bound = [&] { return At(":") || At("]") ? Constant({}) : ParseExpression(); };
  Expression start = At(":") ? Constant({}) : ParseTuple();
  if (Accept("]")) return Combine(Kind::kItem, std::move(subject), std::move(start));
  Expect(":");
  Expression stop = bound();
  Expression step = Accept(":") ? bound() : Constant({});
  Expect("]");
  return Combine(Kind::kSlice, std::move(subject), std::move(start), std::move(stop),
                 std::move(step));
}

std::vector<Expression> ExpressionParser::ParseArguments() {
  return ParseListUntil(")", [&](auto& list) {
    if (At("*") || At("**")) {
      std::string stars = Next().text;
      list.push_back(Invoke(Kind::kSpread, ParseExpression(), {}, std::move(stars)));
    } else if (At("=", 1)) {
      std::string name = ExpectName();
      Next();
      list.push_back(Invoke(Kind::kNamed, ParseExpression(), {}, std::move(name)));
    } else {
      list.push_back(ParseExpression());
    }
  });
}

Expression ExpressionParser::ParseFilters(Expression input) {
  do {
    std::string name = ExpectName();
    std::vector<Expression> arguments = Accept("(") ? ParseArguments() : std::vector<Expression>();
    input = Invoke(Kind::kFilter, std::move(input), std::move(arguments), std::move(name));
  } while (Accept("|"));
  return input;
}

Expression ExpressionParser::ParseFiltersAndTests(Expression subject) {
  while (At("|") || At("is")) {
    const bool filter = Next().text == "|";
    subject = filter ? ParseFilters(std::move(subject)) : ParseTest(std::move(subject));
  }
  return subject;
}

Expression ExpressionParser::ParseTest(Expression subject) {
  const bool negated = Accept("not");
  std::string name = ExpectName();
  // A single argument needs no parentheses, as in `x is divisibleby 3`.
  const bool bare_argument = Peek().kind == Lexeme::Kind::kSymbol
                                 ? At("[") || At("{")
                                 : !At("else") && !At("or") && !At("and");
  std::vector<Expression> arguments;
  if (Accept("(")) {
    arguments = ParseArguments();
  } else if (bare_argument) {
    arguments.push_back(ParsePostfix(ParsePrimary()));
  }
  Expression test = Invoke(Kind::kTest, std::move(subject), std::move(arguments), std::move(name));
  if (!negated) return test;
  return Combine(Kind::kNot, std::move(test));
}

}  // namespace yoke::jinja
