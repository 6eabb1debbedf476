// Instructions by which the lanes of a warp exchange values. The last operand names those lanes.
#include "ptx/interpreter/decoder.h"

namespace ptx {
namespace {

enum Shuffle { kUp, kDown, kButterfly, kIndex };

// Operands: the result, whether its source was in range, the value, and the ISA's b and c.
template <Shuffle kMode>
void shuffle(Warp& w, const Instruction& i, u32 lanes) {
  u32 values[32], in_range = 0;
  std::memcpy(values, w.at(i.operands[2]), sizeof values);
  for (const u32 lane : Lanes{lanes}) {
    const int b = w.at(i.operands[3])[lane] & 31, c = w.at(i.operands[4])[lane],
              segment = c >> 8 & 31;
    const int lowest = lane & segment, limit = lowest | (c & 31 & ~segment);
    int from = kMode == kUp          ? int(lane) - b
               : kMode == kDown      ? lane + b
               : kMode == kButterfly ? lane ^ b
                                     : lowest | (b & ~segment);
    if (kMode == kUp ? from >= limit : from <= limit)
      in_range |= 1u << lane;
    else
      from = lane;
    if (!(lanes >> from & 1)) w.fail(lane, "a shuffle reads a lane that takes no part");
    w.at(i.operands[0])[lane] = values[from];
  }
  w.set_predicate(i.operands[1], in_range, lanes);
}

// Operands: the lane that is elected, and a predicate that is true in it alone.
void elect(Warp& w, const Instruction& i, u32 lanes) {
  for (const u32 lane : Lanes{lanes}) w.at(i.operands[0])[lane] = *Lanes{lanes};
  w.set_predicate(i.operands[1], lanes & -lanes, lanes);
}

enum Vote { kBallot, kAny, kEvery };

template <Vote kMode>
void vote(Warp& w, const Instruction& i, u32 lanes) {
  const u32 ayes = *w.at(i.operands[1]) & lanes;
  if (kMode == kBallot) {
    for (const u32 lane : Lanes{lanes}) w.at(i.operands[0])[lane] = ayes;
  } else {
    w.set_predicate(i.operands[0], (kMode == kAny ? ayes != 0 : ayes == lanes) ? kAll : 0, lanes);
  }
}

bool decode_shuffle(Decoder& d) {
  d.take("b32");
  d.add(d[0][0], 4);
  d.add(d[0].size() > 1 ? d[0][1] : Operand{Operand::kSink}, 0);
  for (int i = 1; i < 5; ++i) d.add(d[i], 4);
  if (d.take("up")) return d.finish(shuffle<kUp>, Flow::kMembers);
  if (d.take("down")) return d.finish(shuffle<kDown>, Flow::kMembers);
  if (d.take("bfly")) return d.finish(shuffle<kButterfly>, Flow::kMembers);
  return d.take("idx") && d.finish(shuffle<kIndex>, Flow::kMembers);
}

bool decode_elect(Decoder& d) {
  d.add(d[0].at(0), 4);
  d.add(d[0].at(1), 0);
  d.add(d[1], 4);
  return d.finish(elect, Flow::kMembers);
}

bool decode_vote(Decoder& d) {
  d.add(d[0], d.take_type().kind == Type::kPredicate ? 0 : 4);
  d.add(d[1], 0);
  d.add(d[2], 4);
  if (d.take("ballot")) return d.finish(vote<kBallot>, Flow::kMembers);
  if (d.take("any")) return d.finish(vote<kAny>, Flow::kMembers);
  return d.take("all") && d.finish(vote<kEvery>, Flow::kMembers);
}

}  // namespace

bool decode_collective(Decoder& d) {
  if (d.is("shfl")) return d.take("sync") && decode_shuffle(d);
  if (d.is("elect")) return d.take("sync") && decode_elect(d);
  return d.is("vote") && d.take("sync") && decode_vote(d);
}

}  // namespace ptx
