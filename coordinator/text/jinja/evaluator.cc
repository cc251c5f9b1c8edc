#include "coordinator/text/jinja/evaluator.h"

#include <algorithm>
#include <unordered_map>

#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/objects.h"
#include "coordinator/text/jinja/printing.h"

namespace yoke::jinja {
namespace {

// Names point into the template or the caller's variables.
struct Scope {
  explicit Scope(std::shared_ptr<Scope> outer) : parent(std::move(outer)) {}

  void Set(std::string_view name, Value value) {
    if (variables.insert_or_assign(name, std::move(value)).second) charge.Add(3, sizeof(Value));
  }

  Value Find(std::string_view name) const {
    for (const Scope* scope = this; scope != nullptr; scope = scope->parent.get()) {
      Budget::Spend(1);
      const auto found = scope->variables.find(name);
      if (found != scope->variables.end()) return found->second;
    }
    return FindGlobal(name);
  }

  std::shared_ptr<Scope> parent;
  std::unordered_map<std::string_view, Value> variables;
  Charge charge{sizeof(Scope)};
};

using ScopePointer = std::shared_ptr<Scope>;

ScopePointer Inside(const ScopePointer& outer) { return std::make_shared<Scope>(outer); }

// The name under which a statement's rendered body is kept. No template can spell it.
constexpr std::string_view kBodyName = "<body>";

enum class Flow : uint8_t { kNext, kBreak, kContinue };

class Evaluator {
 public:
  Evaluator() = default;
  Evaluator(const Evaluator&) = delete;
  Evaluator& operator=(const Evaluator&) = delete;

  // Only namespaces and the scopes of macros can form cycles or long chains. Emptying them while
  // all are alive frees everything, without deep recursion.
  ~Evaluator() {
    for (const auto& space : namespaces_) space->Clear();
    for (const ScopePointer& scope : closures_) scope->variables.clear();
  }

  std::string Run(const Block& block, const Entries& variables) {
    const ScopePointer scope = Inside(nullptr);
    scope->Set("namespace",
               Value::Function([this](const auto& given) { return MakeNamespace(given); }));
    for (const auto& [name, value] : variables) scope->Set(name.string(), value);
    return Capture(block, scope);
  }

 private:
  std::string Capture(const Block& block, const ScopePointer& scope) {
    TextBuilder out;
    Execute(block, scope, out);
    return out.Take();
  }

  Flow Execute(const Block& block, const ScopePointer& scope, TextBuilder& out) {
    for (const Statement& statement : block) {
      try {
        const Descent descent;
        if (const Flow flow = Execute(statement, scope, out); flow != Flow::kNext) return flow;
      } catch (Error& error) {
        if (error.line == 0) error.line = statement.line;
        throw;
      }
    }
    return Flow::kNext;
  }

  Flow Execute(const Statement& statement, const ScopePointer& scope, TextBuilder& out) {
    switch (statement.kind) {
      case Statement::Kind::kPrint:
        Print(EvaluateWithBody(statement, scope), out);
        break;
      case Statement::Kind::kSet:
        Assign(statement.expressions[0], EvaluateWithBody(statement, scope), *scope);
        break;
      case Statement::Kind::kMacro:
        scope->Set(statement.name, MakeMacro(statement, scope));
        break;
      case Statement::Kind::kCall:
        Print(CallWithBody(statement, scope), out);
        break;
      case Statement::Kind::kIf:
        return Execute(ChooseBranch(statement, *scope), scope, out);
      case Statement::Kind::kFor:
        return ExecuteLoop(statement, scope, out);
      case Statement::Kind::kWith:
        return ExecuteWith(statement, scope, out);
      case Statement::Kind::kBreak:
        return Flow::kBreak;
      case Statement::Kind::kContinue:
        return Flow::kContinue;
    }
    return Flow::kNext;
  }

  // The statement's last expression, which may refer to its body.
  Value EvaluateWithBody(const Statement& statement, const ScopePointer& scope) {
    if (statement.blocks.empty()) return Evaluate(statement.expressions.back(), *scope);
    const ScopePointer inner = Inside(scope);
    inner->Set(kBodyName, Value::String(Capture(statement.blocks[0], inner)));
    return Evaluate(statement.expressions.back(), *inner);
  }

  const Block& ChooseBranch(const Statement& statement, const Scope& scope) {
    for (size_t i = 0; i < statement.expressions.size(); ++i) {
      if (Evaluate(statement.expressions[i], scope).truth()) return statement.blocks[i];
    }
    return statement.blocks.back();
  }

  Value LoopItems(const Statement& loop, const ScopePointer& scope) {
    Value all = Iterate(Evaluate(loop.expressions[1], *scope));
    if (loop.expressions.size() < 3) return all;
    Scope inner(scope);
    Items chosen;
    for (const Value& item : all.items()) {
      Assign(loop.expressions[0], item, inner);
      if (Evaluate(loop.expressions[2], inner).truth()) chosen.push_back(item);
    }
    return Value::List(std::move(chosen));
  }

  Flow ExecuteLoop(const Statement& loop, const ScopePointer& scope, TextBuilder& out) {
    const Value list = LoopItems(loop, scope);
    // Jinja runs the `else` block unless some iteration reached the end of the body.
    bool completed = false;
    for (size_t i = 0; i < list.items().size(); ++i) {
      const ScopePointer inner = Inside(scope);
      Assign(loop.expressions[0], list.items()[i], *inner);
      inner->Set("loop", Value::Of(std::make_shared<LoopState>(list, i)));
      const Flow flow = Execute(loop.blocks[0], inner, out);
      if (flow == Flow::kBreak) break;
      completed |= flow == Flow::kNext;
    }
    return completed ? Flow::kNext : Execute(loop.blocks[1], Inside(scope), out);
  }

  Flow ExecuteWith(const Statement& with, const ScopePointer& scope, TextBuilder& out) {
    const ScopePointer inner = Inside(scope);
    for (size_t i = 0; i < with.expressions.size(); i += 2) {
      Assign(with.expressions[i], Evaluate(with.expressions[i + 1], *scope), *inner);
    }
    return Execute(with.blocks[0], inner, out);
  }

  void Assign(const Expression& target, const Value& value, Scope& scope) {
    const Descent descent;
    if (target.kind == Expression::Kind::kVariable) return scope.Set(target.name, value);
    if (target.kind == Expression::Kind::kAttribute) {
      const Value owner = Evaluate(target.operands[0], scope);
      auto* space = owner.is_object() ? dynamic_cast<Namespace*>(&owner.object()) : nullptr;
      if (space == nullptr) owner.Reject("a namespace");
      return space->Set(target.name, value);
    }
    const Value list = Iterate(value);
    if (list.items().size() != target.operands.size()) {
      Fail({"cannot unpack ", std::to_string(list.items().size()), " values into ",
            std::to_string(target.operands.size()), " names"});
    }
    for (size_t i = 0; i < target.operands.size(); ++i) {
      Assign(target.operands[i], list.items()[i], scope);
    }
  }

  Value MakeNamespace(const Arguments& arguments) {
    const auto space = std::make_shared<Namespace>();
    namespaces_.push_back(space);
    for (const auto& [name, value] : EntriesFrom(arguments)) space->Set(name.string(), value);
    return Value::Of(space);
  }

  Value MakeMacro(const Statement& macro, const ScopePointer& scope) {
    charge_.Add(sizeof(ScopePointer));
    closures_.push_back(scope);
    return Value::Function([this, &macro, scope](const Arguments& arguments) {
      const ScopePointer inner = Inside(scope);
      BindParameters(macro, arguments, *inner);
      return Value::String(Capture(macro.blocks[0], inner));
    });
  }

  void BindParameters(const Statement& macro, const Arguments& arguments, Scope& scope) {
    const std::vector<Expression>& parameters = macro.expressions;
    Arguments extras = arguments.After(parameters.size());
    const auto bind = [&](std::string_view name, Value value) {
      scope.Set(name, std::move(value));
      std::erase_if(extras.named, [&](const auto& entry) { return entry.first.string() == name; });
    };
    if (const Value* caller = arguments.Find(kByName, "caller")) bind("caller", *caller);
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Expression& parameter = parameters[i];
      const Value* given = arguments.Find(i, parameter.name);
      bind(parameter.name, given != nullptr             ? *given
                           : parameter.operands.empty() ? Value::Undefined(parameter.name)
                                                        : Evaluate(parameter.operands[0], scope));
    }
    if (macro.takes_extras) {
      scope.Set("varargs", Value::Tuple(std::move(extras.positional)));
      scope.Set("kwargs", Value::Dict(std::move(extras.named)));
    } else if (!extras.positional.empty() || !extras.named.empty()) {
      Fail({"the macro '", macro.name, "' is given an argument that it does not take"});
    }
  }

  Value CallWithBody(const Statement& statement, const ScopePointer& scope) {
    const Expression& call = statement.expressions[0];
    Charge held;
    Arguments arguments = EvaluateArguments(call, *scope, held);
    arguments.named.emplace_back(Value::String("caller"), MakeMacro(statement.blocks[0][0], scope));
    return Evaluate(call.operands[0], *scope).object().Call(arguments);
  }

  Value Evaluate(const Expression& expression, const Scope& scope) {
    using Kind = Expression::Kind;
    const Descent descent;
    const auto operand = [&](size_t i) { return Evaluate(expression.operands[i], scope); };
    switch (expression.kind) {
      case Kind::kConstant:
        return expression.constant;
      case Kind::kVariable:
        return scope.Find(expression.name);
      case Kind::kBody:
        return scope.Find(kBodyName);
      case Kind::kAttribute:
        return GetAttribute(operand(0), expression.name);
      case Kind::kItem:
        return GetItem(operand(0), operand(1));
      case Kind::kSlice:
        return GetSlice(operand(0), operand(1), operand(2), operand(3));
      case Kind::kNegative:
      case Kind::kPositive:
        return Signed(operand(0), expression.kind == Kind::kNegative ? -1 : 1);
      case Kind::kNot:
        return Value::Boolean(!operand(0).truth());
      case Kind::kAnd:
      case Kind::kOr: {
        const Value left = operand(0);
        return left.truth() == (expression.kind == Kind::kOr) ? left : operand(1);
      }
      case Kind::kConditional:
        return operand(operand(1).truth() ? 0 : 2);
      case Kind::kOperation:
        return EvaluateOperation(expression, scope);
      case Kind::kComparison:
        return Value::Boolean(EvaluateComparison(expression, scope));
      case Kind::kList:
      case Kind::kTuple:
      case Kind::kDict:
        return EvaluateContainer(expression, scope);
      default:
        return EvaluateCall(expression, scope);
    }
  }

  static Value Signed(const Value& value, int sign) {
    if (!value.is_number()) value.Reject("a number");
    return Apply(Operator::kMultiply, value, Value::Integer(sign));
  }

  Value EvaluateOperation(const Expression& run, const Scope& scope) {
    Value result = Evaluate(run.operands[0], scope);
    for (size_t i = 0; i < run.operators.size(); ++i) {
      result = Apply(run.operators[i], result, Evaluate(run.operands[i + 1], scope));
    }
    return result;
  }

  bool EvaluateComparison(const Expression& chain, const Scope& scope) {
    Value left = Evaluate(chain.operands[0], scope);
    for (size_t i = 0; i < chain.operators.size(); ++i) {
      Value right = Evaluate(chain.operands[i + 1], scope);
      if (!Apply(chain.operators[i], left, right).truth()) return false;
      left = std::move(right);
    }
    return true;
  }

  Value EvaluateContainer(const Expression& container, const Scope& scope) {
    const Charge held(container.operands.size() * sizeof(Value));
    Items items;
    for (const Expression& item : container.operands) items.push_back(Evaluate(item, scope));
    if (container.kind == Expression::Kind::kList) return Value::List(std::move(items));
    if (container.kind == Expression::Kind::kTuple) return Value::Tuple(std::move(items));
    Entries entries;
    for (size_t i = 0; i < items.size(); i += 2) SetEntry(entries, items[i], items[i + 1]);
    return Value::Dict(std::move(entries));
  }

  // A call, a filter or a test.
  Value EvaluateCall(const Expression& call, const Scope& scope) {
    const Value subject = Evaluate(call.operands[0], scope);
    Charge held;
    const Arguments arguments = EvaluateArguments(call, scope, held);
    if (call.kind == Expression::Kind::kCall) return subject.object().Call(arguments);
    if (call.kind == Expression::Kind::kFilter) return ApplyFilter(call.name, subject, arguments);
    return Value::Boolean(ApplyTest(call.name, subject, arguments));
  }

  // `held` pays for the arguments.
  Arguments EvaluateArguments(const Expression& call, const Scope& scope, Charge& held) {
    Arguments arguments;
    held.Add(call.operands.size(), sizeof(Value));
    for (size_t i = 1; i < call.operands.size(); ++i) {
      const Expression& argument = call.operands[i];
      if (argument.kind == Expression::Kind::kNamed) {
        arguments.named.emplace_back(Value::String(argument.name),
                                     Evaluate(argument.operands[0], scope));
      } else if (argument.kind == Expression::Kind::kSpread) {
        const Value spread = Evaluate(argument.operands[0], scope);
        held.Add(Length(spread), 8 * sizeof(Value));
        if (argument.name == "**") {
          std::ranges::copy(spread.entries(), std::back_inserter(arguments.named));
        } else {
          std::ranges::copy(Iterate(spread).items(), std::back_inserter(arguments.positional));
        }
      } else {
        arguments.positional.push_back(Evaluate(argument, scope));
      }
    }
    return arguments;
  }

  std::vector<std::shared_ptr<Namespace>> namespaces_;
  std::vector<ScopePointer> closures_;
  Charge charge_;
};

}  // namespace

std::string Render(const Block& block, const Entries& variables) {
  return Evaluator().Run(block, variables);
}

}  // namespace yoke::jinja
