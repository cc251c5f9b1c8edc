// The grammar of expressions, over a cursor that the statement parser shares.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/text/jinja/lexer.h"
#include "coordinator/text/jinja/syntax.h"

namespace yoke::jinja {

Expression Constant(Value value);

class ExpressionParser {
 public:
  // Counts a level of the parsers' own recursion while it lives.
  class Level {
   public:
    explicit Level(ExpressionParser& parser);
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --depth_; }

   private:
    int& depth_;
  };

  // `lexemes` must outlive the parser.
  explicit ExpressionParser(std::span<const Lexeme> lexemes) : rest_(lexemes) {}

  const Lexeme& Peek(size_t ahead = 0) const;
  const Lexeme& Next();
  // These look for a symbol or a name.
  bool At(std::string_view word, size_t ahead = 0) const;
  bool Accept(std::string_view word);
  void Expect(std::string_view word);
  std::string ExpectName();
  [[noreturn]] void Unexpected(std::string_view expected) const;

  // An expression, or several with commas between, which make a tuple.
  Expression ParseTuple(bool allow_conditional = true);
  Expression ParseExpression();
  // What can be assigned to: a name, `name.attribute`, or a tuple of those.
  Expression ParseTarget();
  // `name(arguments) | ...` applied to `input`.
  Expression ParseFilters(Expression input);
  // The rest of an argument list, after its opening parenthesis.
  std::vector<Expression> ParseArguments();

 private:
  using Kind = Expression::Kind;

  Expression Make(Kind kind, std::vector<Expression> operands, std::string name = {}) const;
  template <typename... Operands>
  Expression Combine(Kind kind, Operands... operands) const;
  Expression Invoke(Kind kind, Expression subject, std::vector<Expression> arguments,
                    std::string name = {}) const;
  template <typename Parser>
  std::vector<Expression> ParseListUntil(std::string_view closer, const Parser& parse);
  template <typename Parser>
  Expression ParseBareTuple(const Parser& parse);

  Expression ParseOr();
  Expression ParseAnd();
  Expression ParseNot();
  Expression ParseOperation(int precedence);
  Expression ParseSigned();
  Expression ParsePrimary();
  Expression ParseLiteral();
  Expression ParsePostfix(Expression subject);
  Expression ParseSubscript(Expression subject);
  Expression ParseFiltersAndTests(Expression subject);
  Expression ParseTest(Expression subject);

  std::span<const Lexeme> rest_;
  int depth_ = 0;
};

}  // namespace yoke::jinja
