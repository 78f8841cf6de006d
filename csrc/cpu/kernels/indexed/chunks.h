// Reads the coordinates of an indexed step, a chunk of entries at a time, and checks them on the way.
//
// A chunk tells the sums where each entry finds its factors, and which entries add to the same outputs. For
// "ij,j->i" with entries at (0, 2), (0, 5) and (3, 1):
//
//     lookup of the values   0 1 2
//     lookup of the vector   2 5 1
//     ends of the runs       2 3
//     their targets          0 3

constexpr auto kInTurn = [] {
  std::array<int64_t, kChunkRoom> numbers = {};
  for (int64_t i = 0; i < kChunkRoom; ++i) numbers[i] = i;
  return numbers;
}();

// Entry i of the chunk lies at origin + places[i] * stride in a tensor.
struct Lookup {
  const int64_t* places;
  int64_t stride, origin = 0;

  // Without the origin.
  FE_INLINE int64_t operator[](int64_t entry) const { return places[entry] * stride; }
  bool is_in_turn() const { return places == kInTurn.data() && stride == 1; }
};

class Chunks {
  using Indices = Vector<int64_t>;
  static constexpr int kLanes = kWidth<int64_t>;

 public:
  explicit Chunks(const IndexedJob& job)
      : plan_(job.plan),
        step_(plan_.step),
        range_(job.range),
        axes_(step_.coordinates.size()),
        scratch_(Scratch::Packing, (axes_ + step_.factors.size() + kOwnLists) * kChunkRoom * sizeof(int64_t)),
        lookups_(step_.factors.size()) {
    const bool takes_all = plan_.way == IndexedPlan::Scatter;
    if (step_.is_compressed) {
      row_ = takes_all ? 0 : range_.begin;
      end_ = takes_all ? step_.coordinates[0].size : range_.end;
      entry_ = step_.coordinates[0][row_];
    } else {
      entry_ = takes_all ? 0 : range_.begin;
      end_ = takes_all ? step_.entries : range_.end;
    }
    is_valid = entry_ >= 0 && entry_ <= step_.entries;
    const auto has_rows = [](const IndexedTensor& factor) { return factor.along_coordinates[0] != 0; };
    has_runs_of_rows_ = plan_.way == IndexedPlan::ByRows && plan_.overwrites;
    lists_rows_ = !has_runs_of_rows_ || ranges::any_of(step_.factors, has_rows);
  }

  // False after the last one, or at a coordinate that is out of range.
  bool next() {
    if (!is_valid || (step_.is_compressed ? row_ : entry_) >= end_) return false;
    first_ = entry_;
    step_.is_compressed ? walk_rows() : void(entry_ = std::min(entry_ + kChunk, end_));
    count = entry_ - first_;
    for (int axis = step_.is_compressed; axis < axes_ && is_valid; ++axis) read_coordinates(axis);
    if (!is_valid) return false;
    is_whole_ = plan_.way != IndexedPlan::Scatter;
    if (!is_whole_) keep_own_entries();
    for (size_t factor = 0; factor < lookups_.size(); ++factor)
      lookups_[factor] = look_up(step_.factors[factor], list(kOwnLists + axes_ + factor));
    if (has_runs_of_rows_)
      targets = {list(kTargets), step_.result.along_coordinates[0]};
    else
      find_runs();
    return true;
  }

  const Lookup& lookup(int factor) const { return lookups_[factor]; }
  const int64_t* ends() const { return ends_; }

  bool is_valid;
  int64_t count = 0;  // of the entries
  // Entries that follow each other and add to the same outputs form a run. Run r stops before ends()[r].
  int64_t runs = 0;
  Lookup targets = {};
  int64_t first_new_run = 0;  // those before it add to what the outputs hold

 private:
  enum OwnList { kEntries, kEnds, kTargets, kOwnLists };

  int64_t* list(int index) const { return reinterpret_cast<int64_t*>(scratch_.data()) + index * kChunkRoom; }
  int64_t* coordinates(int axis) const { return list(kOwnLists + axis); }

  // Each row is a run, even an empty one. A row that does not fit goes on in the next chunk.
  void walk_rows() {
    const Coordinates pointers = step_.coordinates[0];
    int64_t *const ends = list(kEnds), *const rows = list(kTargets), *const row_of_entry = coordinates(0);
    const int64_t start = entry_, most = start + kChunk, entries = step_.entries,
                  last_row = std::min(end_, row_ + kChunk);
    const bool lists_rows = lists_rows_;
    int64_t row = row_, entry = start, run = 0;
    first_new_run = is_inside_row_;
    is_inside_row_ = false;
    for (; row < last_row; ++row) {
      int64_t end = pointers[row + 1];
      if (end < entry || end > entries) return void(is_valid = false);
      // Where a row is cut must not depend on where a thread began.
      if (end > most && run > 0) break;
      const bool is_cut = end > most;
      end = std::min(end, most);
      if (lists_rows) {
        int64_t i = entry - start;
        do write(row_of_entry + i, repeat<Indices>(row));
        while ((i += kLanes) < end - start);
      }
      rows[run] = row;
      ends[run++] = (entry = end) - start;
      if (is_cut) {
        is_inside_row_ = true;
        break;
      }
    }
    row_ = row;
    entry_ = entry;
    runs = run;
  }

  void read_coordinates(int axis) {
    const Coordinates from = step_.coordinates[axis];
    int64_t* const to = coordinates(axis);
    if (from.is_counted) return count_coordinates(from, to);
    const int64_t whole = from.stride == 1 ? count / kLanes * kLanes : 0, start = first_, length = count;
    Indices signs = {};  // of each coordinate, and of its distance from the last that is allowed
    for (int64_t i = 0; i < whole; i += kLanes) {
      const Indices found =
          from.is_wide
              ? read<Indices>(from.data + 8 * (start + i))
              : __builtin_convertvector(read<Vector<int32_t, kLanes>>(from.data + 4 * (start + i)), Indices);
      __builtin_prefetch(from.data + (from.is_wide ? 8 : 4) * (start + i + kChunk));
      write(to + i, found);
      signs |= found | (from.size - 1 - found);
    }
    int64_t sign = 0;
    for (int64_t i = whole; i < length; ++i) {
      to[i] = from[start + i];
      sign |= to[i] | (from.size - 1 - to[i]);
    }
    for (int lane = 0; lane < kLanes; ++lane) sign |= signs[lane];
    is_valid = sign >= 0;
  }

  void count_coordinates(const Coordinates from, int64_t* const to) const {
    if (count == 0) return;
    for (int64_t i = 0, length = count, index = from.of_entry(first_), within = first_ % from.stride;
         i < length; ++i) {
      to[i] = index;
      if (++within < from.stride) continue;
      within = 0;
      index = index + 1 == from.size ? 0 : index + 1;
    }
  }

  void keep_own_entries() {
    int64_t *const keys = coordinates(plan_.key), length = count;
    const int64_t low = range_.begin, span = std::max<int64_t>(range_.end - range_.begin, 0);
    write(keys + length, repeat<Indices>(low + span));  // which are not kept
    const auto keep = [=](const int64_t* from, int64_t* to) FE_INLINE_LAMBDA {
      int64_t kept = 0;
      for (int64_t i = 0; i < length; i += kLanes)
        kept += write_where_below(to + kept, read<Indices>(from + i), read<Indices>(keys + i) - low, span);
      return kept;
    };
    count = keep(kInTurn.data(), list(kEntries));
    is_whole_ = count == length;
    if (is_whole_ || count == 0) return;
    for (int axis = 0; axis < axes_; ++axis) {
      if (axis != plan_.key) keep(coordinates(axis), coordinates(axis));
    }
    keep(keys, keys);
  }

  // Most tensors have one indexed axis, whose list then serves as it is.
  Lookup look_up(const IndexedTensor& tensor, int64_t* const sums) const {
    Lookup found = {is_whole_ ? kInTurn.data() : list(kEntries), tensor.along_entries};
    for (int axis = 0; axis < axes_; ++axis) {
      const Lookup more = {coordinates(axis), tensor.along_coordinates[axis]};
      if (more.stride == 0) continue;
      for (int64_t i = 0, length = count; i < length && found.stride != 0; ++i) sums[i] = found[i] + more[i];
      found = found.stride == 0 ? more : Lookup{sums, 1};
    }
    found.origin = first_ * tensor.along_entries;
    return found;
  }

  // By a glance. Each entry may then as well be a run of its own.
  bool has_short_runs(const Lookup& outputs) const {
    constexpr int64_t kSampled = 32;
    int64_t changes = 0;
    for (int64_t i = 1; i < std::min(count, kSampled); ++i) changes += outputs[i] != outputs[i - 1];
    return changes > kSampled * 3 / 4;
  }

  void find_runs() {
    int64_t *const ends = list(kEnds), *const places = list(kTargets), run = 0;
    const Lookup outputs = look_up(step_.result, places);
    first_new_run = plan_.overwrites ? 0 : kChunkRoom;
    const bool are_single = plan_.way == IndexedPlan::ByEntries || has_short_runs(outputs);
    ends_ = are_single ? kInTurn.data() + 1 : ends;
    if (are_single) {
      runs = count;
      targets = outputs;
      return;
    }
    targets = {places, outputs.stride};
    runs = 0;
    if (count == 0) return;
    const int64_t last = count - 1, last_place = outputs.places[last];
    for (int64_t i = 0; i < last && outputs.stride != 0; i += kLanes) {
      const auto place = read<Indices>(outputs.places + i), end = read<Indices>(kInTurn.data() + i + 1);
      const Indices goes_on = (place == read<Indices>(outputs.places + i + 1)) | (end > last);
      write_where_below(places + run, place, goes_on, 1);
      run += write_where_below(ends + run, end, goes_on, 1);
    }
    places[run] = last_place;
    ends[run] = count;
    runs = run + 1;
  }

  const IndexedPlan& plan_;
  const IndexedStep& step_;
  const Range range_;
  const int axes_;
  const Scratch scratch_;
  std::vector<Lookup> lookups_;
  const int64_t* ends_ = list(kEnds);
  int64_t row_ = 0, entry_, end_;  // the end counts rows if they are compressed, and otherwise entries
  int64_t first_ = 0;              // entry of the chunk
  bool is_whole_ = true;           // none of its entries has been left to another thread
  bool is_inside_row_ = false, has_runs_of_rows_, lists_rows_;
};
