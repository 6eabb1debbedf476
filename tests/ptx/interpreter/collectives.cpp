// Instructions by which the lanes of a warp exchange values. The last operand names those lanes.
#include "ptx/interpreter/lanewise.h"

namespace ptx {
namespace {

enum Shuffle { kUp, kDown, kButterfly, kIndex };

// Operands: the result, whether its source was in range, the value, and the ISA's b and c.
template <Shuffle kMode>
void shuffle(Warp& w, const Instruction& i, u32 lanes) {
  const u32 *values = w.at(i.operands[2]), *bs = w.at(i.operands[3]), *cs = w.at(i.operands[4]);
  u32 sources[32], in_range = 0, from_outside = 0;
  for (int lane = 0; lane < 32; ++lane) {
    const int b = bs[lane] & 31, segment = cs[lane] >> 8 & 31;
    const int lowest = lane & segment, limit = lowest | (cs[lane] & 31 & ~segment);
    const int from = kMode == kUp          ? lane - b
                     : kMode == kDown      ? lane + b
                     : kMode == kButterfly ? lane ^ b
                                           : lowest | (b & ~segment);
    const bool valid = kMode == kUp ? from >= limit : from <= limit;
    sources[lane] = valid ? from : lane;
    in_range |= kLaneBits[lane] & -u32(valid);
    from_outside |= kLaneBits[lane] & -(~lanes >> sources[lane] & 1);
  }
  if (from_outside & lanes)
    w.fail(*Lanes{from_outside & lanes}, "a shuffle reads a lane that takes no part");
  u32 results[32];
  for (int lane = 0; lane < 32; ++lane) results[lane] = values[sources[lane]];
  blend(w.at(i.operands[0]), results, lanes);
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
