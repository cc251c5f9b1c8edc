#include "coordinator/grammar/shape.h"

#include <algorithm>
#include <set>

namespace yoke {
namespace {

// Of the sizes of the unions that are multiplied with each other.
constexpr size_t kMaxProduct = 256;

bool IsUnion(const Schema* schema) { return !schema->any_of.empty(); }

void DropExcessUnions(Conjunction& conjunction) {
  size_t product = 1;
  std::erase_if(conjunction, [&](const Schema* schema) {
    if (!IsUnion(schema)) return false;
    const bool is_excess = product > 1 && product * schema->any_of.size() > kMaxProduct;
    if (!is_excess) product *= schema->any_of.size();
    return is_excess;
  });
}

}  // namespace

Conjunction Flatten(Conjunction conjunction, WorkBudget& budget) {
  Conjunction flat;
  for (std::set<const Schema*> seen; !conjunction.empty(); budget.Spend(1)) {
    const Schema* schema = conjunction.back();
    conjunction.pop_back();
    if (!seen.insert(schema).second) continue;
    if (!schema->is_transparent) flat.push_back(schema);
    conjunction.insert(conjunction.end(), schema->all_of.begin(), schema->all_of.end());
  }
  std::ranges::sort(flat, {}, &Schema::id);
  return flat;
}

std::optional<std::vector<Conjunction>> Alternatives(const Conjunction& conjunction,
                                                     WorkBudget& budget) {
  std::vector<Conjunction> plain;
  std::set<Conjunction> seen;
  for (std::vector<Conjunction> open = {conjunction}; !open.empty();) {
    Conjunction rest = std::move(open.back());
    open.pop_back();
    DropExcessUnions(rest);
    const auto found = std::ranges::find_if(rest, IsUnion);
    if (found == rest.end()) {
      plain.push_back(std::move(rest));
      continue;
    }
    const Schema& choice = **found;
    rest.erase(found);
    for (const Schema* branch : choice.any_of) {
      // `rest` is flat already. To flatten it again would bring back the union that it has lost.
      Conjunction merged;
      std::ranges::set_union(rest, Flatten({branch}, budget), std::back_inserter(merged), {},
                             &Schema::id, &Schema::id);
      budget.Spend(std::ssize(merged));
      if (budget.is_spent()) return std::nullopt;
      if (seen.insert(merged).second) open.push_back(std::move(merged));
    }
  }
  return plain;
}

Shape::Shape(Conjunction conjunction) : parts(std::move(conjunction)) {
  uint8_t implied_types = 0;
  const Pattern* format = nullptr;
  for (const Schema* part : parts) {
    types &= part->types;
    if (part->object->has_properties) implied_types |= kObject;
    if (part->array->items != nullptr) implied_types |= kArray;
    if (part->constants) enumerated = part;
    number.range.Intersect(part->number->range);
    number.multiple_of = std::max(number.multiple_of, part->number->multiple_of);
    length.Intersect(part->string->length);
    item_count.Intersect(part->array->item_count);
    property_count.Intersect(part->object->property_count);
    if (part->string->pattern != nullptr) pattern = part->string->pattern;
    if (part->string->format != nullptr) format = part->string->format;
    prefix_items = std::max(prefix_items, part->array->prefix_items.size());
  }
  // A schema with properties or items but no type surely means that kind of value.
  if (types == kAnyType && implied_types != 0 && enumerated == nullptr) types = implied_types;
  number.is_integer = (types & kFraction) == 0;
  if (pattern == nullptr) pattern = format;
}

Conjunction Shape::OfItem(size_t index) const {
  Conjunction item;
  for (const Schema* part : parts) {
    item.push_back(index < part->array->prefix_items.size() ? part->array->prefix_items[index]
                                                            : part->array->items);
  }
  std::erase(item, nullptr);
  return item;
}

Conjunction Shape::OfProperty(std::string_view name) const {
  Conjunction value;
  for (const Schema* part : parts) {
    std::ranges::copy(part->object->SchemasOf(name), std::back_inserter(value));
  }
  return value;
}

}  // namespace yoke
