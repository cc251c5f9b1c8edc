// A parsed template.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/jinja/value.h"

namespace yoke::jinja {

// The comments show a kind's syntax, with a, b, c and d for its operands in order.
struct Expression {
  enum class Kind : uint8_t {
    kConstant,
    kVariable,     // name
    kList,         // [a, b]
    kTuple,        // (a, b)
    kDict,         // {a: b, c: d}
    kAttribute,    // a.name
    kItem,         // a[b]
    kSlice,        // a[b:c:d]
    kCall,         // a(b, c)
    kFilter,       // a | name(b, c)
    kTest,         // a is name(b, c)
    kNamed,        // name=a, as an argument
    kSpread,       // *a or **a, as an argument, with the stars as its name
    kNegative,     // -a
    kPositive,     // +a
    kOperation,    // a + b - c
    kComparison,   // a < b <= c
    kNot,          // not a
    kAnd,          // a and b
    kOr,           // a or b
    kConditional,  // a if b else c
    kBody,         // The rendered body of the statement that this is part of.
  };

  Kind kind = Kind::kConstant;
  std::vector<Expression> operands;
  std::string name;
  Value constant;
  std::vector<Operator> operators;  // Those between the operands.
  int nesting = 1;
};

struct Statement;
using Block = std::vector<Statement>;

// The comments show a kind's syntax, with a, b and c for its expressions, and A, B and C for its
// blocks. A missing `else` is an empty block.
struct Statement {
  enum class Kind : uint8_t {
    kPrint,  // {{ a }}, or plain text, or {% filter a %} A
    kIf,     // {% if a %} A {% elif b %} B {% else %} C
    kFor,    // {% for a in b if c %} A {% else %} B, where c is optional
    kSet,    // {% set a = b %}, or {% set a | b %} A
    kWith,   // {% with a = b, ... %} A
    kMacro,  // {% macro name(a, b, ...) %} A, with each parameter a kVariable or a kNamed
    kCall,   // {% call a %} A, where A holds just the body, as a kMacro
    kBreak,
    kContinue,
  };

  Kind kind = Kind::kPrint;
  int line = 0;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
  std::string name;
  bool takes_extras = false;  // The macro mentions `varargs` or `kwargs`.
};

}  // namespace yoke::jinja
