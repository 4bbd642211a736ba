// Merges the sorted lists of rescore.cl into a ranking's entries: [query][k][key, column], with the
// worst first. A work-item has one candidate, and finds its rank by a search in each other list.

kernel void merge_slices(const Box box, const long k, const long length, const long slices,
                         global const long *keys, global const uint *rows, global long2 *entries) {
  const long list = get_global_id(0) / k, place = get_global_id(0) % k, query = list / slices;
  if (query >= box.rows) return;
  const long key = keys[list * length + place];
  const uint row = rows[list * length + place];
  long rank = place;
  for (long other = query * slices; other < (query + 1) * slices; other++) {
    uint low = 0, high = other == list ? 0 : k;
    while (low < high) {  // An earlier slice has the lower rows, and so wins a tie.
      const uint middle = (low + high) / 2;
      const long its = keys[other * length + middle];
      if (its > key || (its == key && other < list)) low = middle + 1;
      else high = middle;
    }
    if ((rank += low) >= k) return;
  }
  entries[query * k + k - 1 - rank] = (long2)(key, row == UINT_MAX ? LONG_MAX : row - box.column);
}
