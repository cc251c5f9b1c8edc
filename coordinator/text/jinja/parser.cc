#include "coordinator/text/jinja/parser.h"

#include <algorithm>
#include <utility>

#include "coordinator/text/jinja/expression_parser.h"

namespace yoke::jinja {
namespace {

Expression Body() { return {.kind = Expression::Kind::kBody}; }

// Each Parse method for a tag starts after its keyword, and stops before its last `%}`.
class StatementParser {
 public:
  explicit StatementParser(std::span<const Lexeme> lexemes) : in_(lexemes) {}

  // Parses up to the keyword of a tag in `closers`, or with none, up to the end.
  Block ParseBlock(std::initializer_list<std::string_view> closers) {
    const ExpressionParser::Level level(in_);
    Block block;
    while (in_.Peek().kind != Lexeme::Kind::kEnd) {
      Statement statement{.line = in_.Peek().line};
      if (in_.Accept("{{")) {
        statement.expressions.push_back(in_.ParseTuple());
        in_.Expect("}}");
      } else if (in_.Accept("{%")) {
        if (std::ranges::any_of(closers, [&](auto word) { return in_.At(word); })) return block;
        ParseTag(statement);
        in_.Expect("%}");
      } else {
        statement.expressions.push_back(Constant(Value::String(in_.Next().text)));
      }
      block.push_back(std::move(statement));
    }
    if (closers.size() > 0) in_.Unexpected("'" + std::string(*std::rbegin(closers)) + "'");
    return block;
  }

 private:
  void ParseTag(Statement& statement) {
    if (in_.Accept("if")) return ParseIf(statement);
    if (in_.Accept("for")) return ParseFor(statement);
    if (in_.Accept("set")) return ParseSet(statement);
    if (in_.Accept("with")) return ParseWith(statement, "endwith");
    if (in_.Accept("generation")) return ParseWith(statement, "endgeneration");
    if (in_.Accept("filter")) return ParseFilter(statement);
    if (in_.Accept("macro")) return ParseMacro(statement);
    if (in_.Accept("call")) return ParseCall(statement);
    if (!in_.At("break") && !in_.At("continue")) {
      Fail({"unexpected tag '", in_.Peek().text, "'"}, statement.line);
    }
    if (!in_loop_) Fail({"'", in_.Peek().text, "' is outside a loop"}, statement.line);
    statement.kind =
        in_.Next().text == "break" ? Statement::Kind::kBreak : Statement::Kind::kContinue;
  }

  Block ParseBranch(std::initializer_list<std::string_view> closers) {
    in_.Accept(":");
    in_.Expect("%}");
    return ParseBlock(closers);
  }

  // A block that is rendered to a string, and so cannot be left by `break`.
  void ParseCapturedBody(Statement& statement, std::string_view closer) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    const Lexeme* first = &in_.Peek();
    statement.blocks.push_back(ParseBranch({closer}));
    statement.takes_extras = std::any_of(first, &in_.Next(), [](const Lexeme& lexeme) {
      return lexeme.kind == Lexeme::Kind::kName &&
             (lexeme.text == "varargs" || lexeme.text == "kwargs");
    });
    in_loop_ = was_in_loop;
  }

  void ParseElse(Statement& statement, std::string_view closer) {
    statement.blocks.push_back(in_.Accept("else") ? ParseBranch({closer}) : Block());
    in_.Expect(closer);
  }

  void ParseIf(Statement& statement) {
    statement.kind = Statement::Kind::kIf;
    do {
      statement.expressions.push_back(in_.ParseTuple(/*allow_conditional=*/false));
      statement.blocks.push_back(ParseBranch({"elif", "else", "endif"}));
    } while (in_.Accept("elif"));
    ParseElse(statement, "endif");
  }

  void ParseFor(Statement& statement) {
    statement.kind = Statement::Kind::kFor;
    statement.expressions.push_back(in_.ParseTarget());
    in_.Expect("in");
    statement.expressions.push_back(in_.ParseTuple(/*allow_conditional=*/false));
    if (in_.Accept("if")) statement.expressions.push_back(in_.ParseExpression());
    const bool was_in_loop = std::exchange(in_loop_, true);
    statement.blocks.push_back(ParseBranch({"else", "endfor"}));
    in_loop_ = was_in_loop;
    ParseElse(statement, "endfor");
  }

  void ParseSet(Statement& statement) {
    statement.kind = Statement::Kind::kSet;
    statement.expressions.push_back(in_.ParseTarget());
    if (in_.Accept("=")) return statement.expressions.push_back(in_.ParseTuple());
    statement.expressions.push_back(in_.Accept("|") ? in_.ParseFilters(Body()) : Body());
    ParseCapturedBody(statement, "endset");
  }

  void ParseWith(Statement& statement, std::string_view closer) {
    statement.kind = Statement::Kind::kWith;
    while (!in_.At("%}")) {
      if (!statement.expressions.empty()) in_.Expect(",");
      statement.expressions.push_back(in_.ParseTarget());
      in_.Expect("=");
      statement.expressions.push_back(in_.ParseExpression());
    }
    statement.blocks.push_back(ParseBranch({closer}));
    in_.Expect(closer);
  }

  void ParseFilter(Statement& statement) {
    statement.expressions.push_back(in_.ParseFilters(Body()));
    ParseCapturedBody(statement, "endfilter");
  }

  void ParseParameters(Statement& statement) {
    in_.Expect("(");
    statement.expressions = in_.ParseArguments();
    for (const Expression& parameter : statement.expressions) {
      if (parameter.kind != Expression::Kind::kVariable &&
          parameter.kind != Expression::Kind::kNamed) {
        Fail({"a parameter must be a name"}, statement.line);
      }
    }
  }

  void ParseMacro(Statement& statement) {
    statement.kind = Statement::Kind::kMacro;
    statement.name = in_.ExpectName();
    ParseParameters(statement);
    ParseCapturedBody(statement, "endmacro");
  }

  // The body becomes a macro named `caller`, which is the one statement of the block.
  void ParseCall(Statement& statement) {
    statement.kind = Statement::Kind::kCall;
    Statement caller{.kind = Statement::Kind::kMacro, .line = statement.line, .name = "caller"};
    if (in_.At("(")) ParseParameters(caller);
    statement.expressions.push_back(in_.ParseExpression());
    if (statement.expressions[0].kind != Expression::Kind::kCall) in_.Unexpected("a call");
    ParseCapturedBody(caller, "endcall");
    statement.blocks.emplace_back().push_back(std::move(caller));
  }

  ExpressionParser in_;
  bool in_loop_ = false;
};

}  // namespace

Block Parse(std::string_view source) {
  const std::vector<Lexeme> lexemes = Lex(source);
  return StatementParser(lexemes).ParseBlock({});
}

}  // namespace yoke::jinja
