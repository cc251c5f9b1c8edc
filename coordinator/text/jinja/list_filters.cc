// The filters that go over a list.
#include <algorithm>

#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/jinja/printing.h"
#include "coordinator/text/jinja/strings.h"

namespace yoke::jinja {
namespace {

Items ItemsOf(const Value& value) {
  Items items = Iterate(value).items();
  Budget::Spend(items.size());
  return items;
}

// Follows a path such as "function.name" or "calls.0". An absent path leads to `item` itself.
Value Follow(Value item, const Value& path) {
  if (path.is_absent()) return item;
  if (!path.is_string()) return GetItem(item, path);
  for (const Value& step : Split(path.string(), Value::String("."), -1, Side::kStart)) {
    const bool index = AllCharacters(step.string(), IsDigit);
    item = GetItem(item, index ? ApplyFilter("int", step, {}) : step);
  }
  return item;
}

// Each item behind the key that it is compared by.
Entries Keyed(const Value& list, const Value& case_sensitive, const Value& path) {
  Entries keyed;
  for (const Value& item : ItemsOf(list)) {
    Value key = Follow(item, path);
    if (key.is_string() && !case_sensitive.truth()) key = Value::String(Lower(key.string()));
    keyed.emplace_back(std::move(key), item);
  }
  return keyed;
}

Items WithoutKeys(const Entries& keyed) {
  Items items;
  for (const auto& entry : keyed) items.push_back(entry.second);
  return items;
}

Value SortByKey(Entries keyed, bool reverse) {
  std::ranges::stable_sort(keyed, [reverse](const auto& a, const auto& b) {
    return reverse ? IsLess(b.first, a.first) : IsLess(a.first, b.first);
  });
  return Value::List(WithoutKeys(keyed));
}

Value Sorted(const Value& list, const Arguments& arguments) {
  return SortByKey(Keyed(list, arguments.Get(1, "case_sensitive"), arguments.Get(2, "attribute")),
                   arguments.Get(0, "reverse").truth());
}

Value SortedEntries(const Value& dict, const Arguments& arguments) {
  const bool by_value = IsEqual(arguments.Get(1, "by"), Value::String("value"));
  return SortByKey(Keyed(Value::List(EntryTuples(dict.entries())),
                         arguments.Get(0, "case_sensitive"), Value::Integer(by_value ? 1 : 0)),
                   arguments.Get(2, "reverse").truth());
}

Value Unique(const Value& list, const Arguments& arguments) {
  Entries seen;
  for (auto& entry :
       Keyed(list, arguments.Get(0, "case_sensitive"), arguments.Get(1, "attribute"))) {
    if (FindEntry(seen, entry.first) == nullptr) seen.push_back(std::move(entry));
  }
  return Value::Generator(WithoutKeys(seen));
}

template <Operator kBeats>
Value Best(const Value& list, const Arguments& arguments) {
  const Entries keyed =
      Keyed(list, arguments.Get(0, "case_sensitive"), arguments.Get(1, "attribute"));
  const auto best = std::ranges::min_element(
      keyed, [](const auto& a, const auto& b) { return Apply(kBeats, a.first, b.first).truth(); });
  return best == keyed.end() ? Value() : best->second;
}

Value Sum(const Value& list, const Arguments& arguments) {
  Value sum = arguments.Get(1, "start", Value::Integer(0));
  for (const Value& item : ItemsOf(list)) {
    sum = Apply(Operator::kAdd, sum, Follow(item, arguments.Get(0, "attribute")));
  }
  return sum;
}

Value Joined(const Value& list, const Arguments& arguments) {
  Items items = ItemsOf(list);
  for (Value& item : items) item = Follow(item, arguments.Get(1, "attribute"));
  return Join(items, ToString(arguments.Get(0, "d")).string());
}

Value Mapped(const Value& list, const Arguments& arguments) {
  Items items = list.truth() ? ItemsOf(list) : Items();
  const Arguments rest = arguments.After(1);
  for (Value& item : items) {
    if (!arguments.positional.empty()) {
      item = ApplyFilter(arguments.positional[0].string(), item, rest);
      continue;
    }
    item = Follow(item, arguments.Need(kByName, "attribute"));
    const Value fallback = arguments.Get(kByName, "default");
    if (item.is_undefined() && !fallback.is_absent()) item = fallback;
  }
  return Value::Generator(std::move(items));
}

// select, reject, selectattr and rejectattr.
template <bool kKeepIf, bool kByAttribute>
Value Selected(const Value& list, const Arguments& arguments) {
  const Value path = kByAttribute ? arguments.Need(0, "attribute") : Value();
  const Value test = arguments.Get(kByAttribute ? 1 : 0, "");
  const Arguments rest = arguments.After(kByAttribute ? 2 : 1);
  Items items = list.truth() ? ItemsOf(list) : Items();
  std::erase_if(items, [&](const Value& item) {
    const Value tested = Follow(item, path);
    return kKeepIf != (test.is_absent() ? tested.truth() : ApplyTest(test.string(), tested, rest));
  });
  return Value::Generator(std::move(items));
}

template <int kIndex>
Value ItemAt(const Value& value, const Arguments& /*arguments*/) {
  return GetItem(value.is_string() ? value : Iterate(value), Value::Integer(kIndex));
}

Value Reversed(const Value& value, const Arguments& /*arguments*/) {
  Items items = ItemsOf(value);
  std::ranges::reverse(items);
  return value.is_string() ? Join(items, "") : Value::Generator(std::move(items));
}

Value Batches(const Value& list, const Arguments& arguments) {
  const int64_t size = arguments.Need(0, "linecount").integer();
  const Value filler = arguments.Get(1, "fill_with");
  const Items items = ItemsOf(list);
  if (size < 1) Fail({"a batch needs at least one item"});
  Items batches;
  for (auto next = items.begin(); next != items.end();) {
    const int64_t count = std::min(size, items.end() - next);
    const Value padding = Apply(Operator::kMultiply, Value::List({filler}),
                                Value::Integer(filler.is_absent() ? 0 : size - count));
    batches.push_back(Apply(Operator::kAdd, Value::List({next, next + count}), padding));
    next += count;
  }
  return Value::Generator(std::move(batches));
}

Value AsList(const Value& value, const Arguments& /*arguments*/) {
  return Value::List(ItemsOf(value));
}

Value EntriesOf(const Value& dict, const Arguments& /*arguments*/) {
  return Value::Generator(dict.is_undefined() ? Items() : EntryTuples(dict.entries()));
}

}  // namespace

const BuiltinTable& ListFilters() {
  static const BuiltinTable table = {
      {"batch", Batches},
      {"dictsort", SortedEntries},
      {"first", ItemAt<0>},
      {"items", EntriesOf},
      {"join", Joined},
      {"last", ItemAt<-1>},
      {"list", AsList},
      {"map", Mapped},
      {"max", Best<Operator::kGreater>},
      {"min", Best<Operator::kLess>},
      {"reject", Selected<false, false>},
      {"rejectattr", Selected<false, true>},
      {"reverse", Reversed},
      {"select", Selected<true, false>},
      {"selectattr", Selected<true, true>},
      {"sort", Sorted},
      {"sum", Sum},
      {"unique", Unique},
  };
  return table;
}

}  // namespace yoke::jinja
