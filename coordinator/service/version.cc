#include "coordinator/service/version.h"

namespace yoke {

const char* Version() { return YOKE_VERSION; }

}  // namespace yoke
