// Checks lists of tensors and writes the multi-tensor engine's table of them.
#include "binding/tensors.h"
#include "multi_tensor/multi_tensor.h"

namespace fusedops {
namespace {

int64_t bytes_of(const TensorLists& table, int64_t entry, int list) {
  return table.words[table.size_at(entry)] * kElementBytes[table.words[table.tensor_at(entry, list) + 1]];
}

// As `tabulate` defines it. True also if there is no memory to find out.
bool shares_memory(const TensorLists& table) {
  int bits = 1;
  while (int64_t{1} << bits < int64_t{2} * table.lists() * table.entries()) ++bits;
  int64_t* const seen = static_cast<int64_t*>(PyMem_Calloc(size_t{1} << bits, sizeof(int64_t)));  // A hash set.
  bool shared = !seen;
  for (int64_t entry = 0; !shared && entry < table.entries(); ++entry) {
    for (int list = 0; table.words[table.size_at(entry)] && list < table.lists(); ++list) {
      const int64_t address = table.words[table.tensor_at(entry, list)], bytes = bytes_of(table, entry, list);
      bool repeated = false;
      for (int earlier = 0; earlier < list; ++earlier) {
        const int64_t other = table.words[table.tensor_at(entry, earlier)],
                      other_bytes = bytes_of(table, entry, earlier);
        const bool same = other == address && other_bytes == bytes;
        repeated |= same;
        shared |= !same && other < address + bytes && address < other + other_bytes;
      }
      if (repeated) continue;
      uint64_t slot = address * 0x9e3779b97f4a7c15u >> (64 - bits);  // Fibonacci hashing.
      while (seen[slot] && seen[slot] != address) slot = (slot + 1) & ((uint64_t{1} << bits) - 1);
      shared |= seen[slot] == address;
      seen[slot] = address;
    }
  }
  PyMem_Free(seen);
  return shared;
}

// Returns the blocks, or -1.
int64_t fill_table(PyObject* lists, int64_t* words) {
  const TensorLists table = {words};
  int64_t blocks = 0, device = 0;
  Description first, other;
  for (int64_t entry = 0; entry < table.entries(); ++entry) {
    for (int list = 0; list < table.lists(); ++list) {
      Description& tensor = list ? other : first;
      PyObject* const tensors = item_of(lists, list);
      PyObject* const item = tensors && length_of(tensors) == table.entries() ? item_of(tensors, entry) : nullptr;
      if (!item || !describe(item, true, tensor) || tensor.dtype > int(DType::kFloat32)) return -1;
      if (!entry && !list) device = tensor.device;
      if (tensor.device != device || tensor.count() != first.count()) return -1;
      if (!(tensor.is_contiguous() && first.is_contiguous()) && !(tensor.is_laid_out_as(first) && first.is_dense()))
        return -1;
      words[table.tensor_at(entry, list)] = tensor.address;
      words[table.tensor_at(entry, list) + 1] = tensor.dtype;
    }
    words[table.size_at(entry)] = first.count();
    blocks += (first.count() + kChunk - 1) / kChunk;
  }
  return blocks;
}

}  // namespace

PyObject* tabulate(PyObject*, PyObject* lists) {
  const int64_t head[] = {length_of(lists), length_of(lists) ? length_of(item_of(lists, 0)) : 0};
  if (!head[1]) return Py_BuildValue("");
  const Result bytes(PyBytes_FromStringAndSize(nullptr, TensorLists{head}.size_at(head[1]) * sizeof(int64_t)));
  if (!bytes.object) return nullptr;
  int64_t* const words = reinterpret_cast<int64_t*>(PyBytes_AsString(bytes.object));
  memcpy(words, head, sizeof head);
  const int64_t blocks = fill_table(lists, words);
  if (blocks < 0) return Py_BuildValue("");
  return Py_BuildValue("ONO", bytes.object, PyLong_FromLongLong(blocks), shares_memory({words}) ? Py_True : Py_False);
}

}  // namespace fusedops
