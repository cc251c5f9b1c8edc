#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/strings/ascii.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/console.h"
#include "coordinator/cli/stop_signals.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

constexpr std::chrono::milliseconds kInterruptCheckInterval(100);

// On a terminal, Ctrl-C cancels the reply that is under way. Any other stop signal ends the
// program, which holds nothing that needs cleaning up and may be blocked reading its input.
class Interrupter {
 public:
  explicit Interrupter(bool terminal)
      : watcher_([this, terminal](const std::stop_token& stop) {
          while (!stop.stop_requested()) {
            if (const auto signal = TakeStopSignal(kInterruptCheckInterval))
              Handle(*signal, terminal);
          }
        }) {}

  // Null between replies.
  void SetCall(grpc::ClientContext* call) {
    const std::lock_guard lock(mutex_);
    call_ = call;
  }

 private:
  void Handle(int signal, bool terminal) {
    const std::lock_guard lock(mutex_);
    if (terminal && signal == SIGINT && call_ != nullptr) return call_->TryCancel();
    if (terminal) std::fputs("\n", stderr);
    std::_Exit(EXIT_SUCCESS);
  }

  std::mutex mutex_;
  grpc::ClientContext* call_ = nullptr;
  std::jthread watcher_;
};

class Chat {
 public:
  Chat(Client client, const v1::GenerateRequest& opening)
      : client_(std::move(client)), opening_(opening), conversation_(opening) {}

  absl::Status Run() {
    ASSIGN_OR_RETURN(const std::string model, AwaitServer());
    if (terminal_) Log(model + ". /clear starts over, Ctrl-C stops a reply, and Ctrl-D leaves.");
    for (std::string line; ReadLine(line) && line != "/exit";) {
      if (line == "/clear") {
        conversation_ = opening_;
      } else if (!line.empty()) {
        RETURN_IF_ERROR(Ask(line));
      }
    }
    return absl::OkStatus();
  }

 private:
  // Returns the model's name.
  absl::StatusOr<std::string> AwaitServer() const {
    while (true) {
      ASSIGN_OR_RETURN(const v1::StatusResponse status, client_.Status());
      if (status.state() != v1::STATE_LOADING) {
        ClearProgress();
        if (status.models_size() <= 1) return status.model();
        return opening_.model().empty() ? status.models(0).name() : opening_.model();
      }
      ShowProgress(status.progress());
      std::this_thread::sleep_for(kInterruptCheckInterval);
    }
  }

  bool ReadLine(std::string& line) const {
    if (terminal_) std::fputs("\n> ", stderr);
    const bool more = !std::getline(std::cin, line).fail();
    if (terminal_ && !more) std::fputs("\n", stderr);
    absl::StripTrailingAsciiWhitespace(&line);
    return more;
  }

  absl::Status Ask(const std::string& question) {
    AddMessage("user", ToValidUtf8(question));
    ReplyPrinter printer;
    grpc::ClientContext call;
    interrupter_.SetCall(&call);
    absl::Status outcome = client_.Generate(
        call, conversation_, [&](const v1::GenerateResponse& news) { return printer.Add(news); });
    interrupter_.SetCall(nullptr);
    RETURN_IF_ERROR(printer.Finish());

    if (terminal_ && (absl::IsOutOfRange(outcome) || absl::IsInvalidArgument(outcome))) {
      Log(std::string(outcome.message()) + "; /clear starts over");
      conversation_.mutable_messages()->RemoveLast();
      return absl::OkStatus();
    }
    if (!(terminal_ && absl::IsCancelled(outcome))) RETURN_IF_ERROR(outcome);
    if (terminal_ && outcome.ok()) Log(printer.Summary());
    AddMessage("assistant", printer.text());
    return absl::OkStatus();
  }

  void AddMessage(const char* role, const std::string& content) {
    v1::Message& message = *conversation_.add_messages();
    message.set_role(role);
    message.set_content(content);
  }

  const bool terminal_ = isatty(STDIN_FILENO) != 0;
  Interrupter interrupter_{terminal_};
  Client client_;
  const v1::GenerateRequest opening_;
  v1::GenerateRequest conversation_;
};

}  // namespace

absl::Status ChatCommand(const std::string& address, const v1::GenerateRequest& request,
                         const ClientOptions& options) {
  ASSIGN_OR_RETURN(Client client, Client::Make(address, options));
  return Chat(std::move(client), request).Run();
}

}  // namespace yoke
