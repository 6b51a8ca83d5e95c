// Where the floats that travel apart from some messages lie.
#pragma once

#include "device/payload.h"
#include "exchange/message.h"

namespace longtail::exchange {

// For messages of gradients, their sums. For messages that ask, the rows that answer them.
device::Payload payload_of(std::span<const Message> messages, const Apart& apart);

}  // namespace longtail::exchange
