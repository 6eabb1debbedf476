#include "cpu/cores.h"

#include <algorithm>
#include <climits>
#include <cstdint>
#include <fstream>
#include <string>

#include "cpu/openmp.h"

namespace fastinf::cpu {
namespace {

// A group without a limit has "max" or -1 as its quota, or no such file.
int quota_in(const std::string& folder, bool unified) {
  int64_t quota = 0, period = 0;
  if (unified) {
    std::ifstream(folder + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return INT_MAX;
  return static_cast<int>(std::min<int64_t>(INT_MAX, (quota + period - 1) / period));
}

// The least quota of the process's control group and those above it, in whole cores.
int quota_cores() {
  int cores = INT_MAX;
  std::ifstream groups("/proc/self/cgroup");
  // A line is "number:controllers:path", with no controllers for the unified hierarchy.
  std::string number, controllers, path;
  while (getline(getline(getline(groups, number, ':'), controllers, ':'), path)) {
    const bool unified = controllers.empty();
    if (!unified && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::string root = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
    for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/')) {
      path.resize(end);
      cores = std::min(cores, quota_in(root + path, unified));
    }
  }
  return cores;
}

}  // namespace

int usable_cores() {
  static const int quota = quota_cores();
  return std::min(quota, openmp::processors());
}

}  // namespace fastinf::cpu
