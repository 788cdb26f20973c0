// tensorctl: the command line.
#include <tensord/settings.h>

#include <CLI/CLI.hpp>
#include <iostream>
#include <map>

#include "cli/arguments.h"
#include "cli/commands.h"
#include "cli/op.h"
#include "cli/top.h"

namespace tensord::cli {
namespace {

constexpr const char* kTensorHelp = "A tensor, or BUNDLE:KEY for a bundle's member";
constexpr const char* kSliceHelp = "Only this part, in Python's notation, such as 0,2:10";

// For a command whose one positional takes any number of words.
struct ListFormatter : CLI::Formatter {
  std::string make_option_usage(const CLI::Option* option) const override {
    return option->get_name() + "...";
  }
};

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "tensorctl " + std::string(version()));
    app_.add_option(
            "--socket", call_.socket,
            "The daemon's socket. Default: $TENSORD_SOCKET, else /run/tensord/tensord.sock\n"
            "if the machine has that daemon, else this user's own, which is started if need be")
        ->type_name("PATH");
    app_.add_flag("--json", call_.json, "Print JSON alone on the standard output");
    app_.footer(
        "Exit status: 0, 1 for a failure, 2 for wrong usage. See also: tensorctl COMMAND --help");
    app_.fallthrough()->require_subcommand(0, 1);
    add_reading_commands();
    add_changing_commands();
  }

  int run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::Success& request) {
      return app_.exit(request);
    } catch (const CLI::ParseError& error) {
      throw UsageError(error.what() + std::string("; see --help"));
    }
    if (app_.get_subcommands().empty()) throw UsageError("a command is needed; see --help");
    actions_.at(app_.get_subcommands()[0])(call_);
    if (!std::cout.flush()) throw std::runtime_error("cannot write the output");
    return 0;
  }

 private:
  using Action = void (*)(const Invocation&);

  CLI::App* command(const std::string& name, const std::string& help, Action action,
                    const std::string& footer = "") {
    CLI::App* const command = app_.add_subcommand(name, help)->footer(footer);
    actions_[command] = action;
    return command;
  }

  static void required(CLI::App* command, const std::string& name, std::string& value,
                       const std::string& help) {
    command->add_option(name, value, help)->required()->type_name("");
  }

  // Bound to the variable itself, an empty word would count as none. A script whose variable is
  // unset would then get the default, and no error.
  static CLI::Option* optional(CLI::App* command, const std::string& name,
                               std::optional<std::string>& value, const std::string& help) {
    return command->add_option_function<std::string>(
        name, [&value](const std::string& word) { value = word; }, help);
  }

  // --NAME and --no-NAME. With neither, the value stays unset.
  static void add_switch(CLI::App* command, const std::string& name, std::optional<bool>& value,
                         const std::string& help_on, const std::string& help_off) {
    const auto add = [&](const std::string& flag, bool on, const std::string& help) {
      return command
          ->add_flag_callback(
              flag, [&value, on] { value = on; }, help)
          ->disable_flag_override();
    };
    CLI::Option* const on = add("--" + name, true, help_on);
    add("--no-" + name, false, help_off)->excludes(on);
  }

  void add_device_options(CLI::App* command) {
    command->add_option("--device", call_.device, "cpu, cuda or cuda:N. Default: cpu")
        ->type_name("DEVICE");
    command->add_option("--cuda-sharing", call_.cuda_sharing, "Default: the daemon's choice")
        ->type_name("vmm|ipc");
  }

  void add_atomic_options(CLI::App* command) {
    CLI::Option* const atomic =
        command->add_flag("--atomic", call_.atomic, "Undo every write that fails or is killed");
    command
        ->add_option("--undo-bytes", call_.undo_bytes,
                     "The most that one write may change, such as 64MiB. Default: everything")
        ->type_name("SIZE")
        ->needs(atomic);
  }

  void add_retention_options(CLI::App* command) {
    optional(command, "--keep", call_.keep,
             "How many versions stay in memory, with the present one")
        ->type_name("N");
    add_switch(command, "persist", call_.persist,
               "Write it to the daemon's --data-dir, so that it outlasts a reboot",
               "Keep it in memory alone, and delete its file");
    add_switch(command, "evictable", call_.evictable,
               "Let it go when memory is short and nobody maps it", "Never evict it");
  }

  void add_reading_commands() {
    CLI::App* const ls = command("ls", "List tensors, bundles, channels and tables", run_ls);
    ls->add_option("PREFIX", call_.name, "Only the names that start with this")->type_name("");
    ls->add_flag("-q,--quiet", call_.quiet, "Print only the names, one a line");

    required(command("info", "Describe what has a name, and who locks it", run_info), "NAME",
             call_.name, "A name, or BUNDLE:KEY");

    CLI::App* const cat = command(
        "cat", "Print a tensor's values or a table's rows exactly", run_cat,
        "On a terminal, a tensor of over 1,000 values is shortened. In a pipe it never is.\n"
        "A table is a line of JSON for each row, with bytes as arrays. Its --slice is START:STOP.");
    required(cat, "NAME", call_.name, "A tensor or a table, BUNDLE:KEY, or TABLE:KEY");
    cat->add_option("--slice", call_.slice, kSliceHelp)->type_name("INDEX");
    cat->add_flag("--allow-torn", call_.allow_torn, "Print it even if a writer died halfway");

    CLI::App* const save =
        command("save", "Write a bundle, a tensor or a table to a file", run_save,
                "The extension picks the format: .npy, .npz, .h5, .pt, or else safetensors.\n"
                "For a table it is .arrow or .parquet.\n"
                "The file is a consistent snapshot, and is replaced whole or not at all.");
    required(save, "NAME", call_.name, "A name, or BUNDLE:KEY");
    required(save, "FILE", call_.file, "The file to write");
    save->add_option(
            "--format", call_.format,
            "safetensors, npy, npz, hdf5, pytorch, arrow or parquet, whatever the extension")
        ->type_name("FORMAT");

    required(command("versions", "List the versions that are kept of a bundle", run_versions,
                     "Oldest first. The last is the present one."),
             "NAME", call_.name, "A bundle");

    command("watch", "Report creations, publications and deletions as they happen", run_watch,
            "With --json, each is one line.")
        ->add_option("PREFIX", call_.name, "Only the names that start with this")
        ->type_name("");

    command("status", "Show the daemon's memory and counts", run_status);

    command(
        "holders", "Show who maps or pins what", run_holders,
        "What is pinned is in a queue, or another unclaimed reference. If its sender has gone,\n"
        "it is freed when the store needs the room.");

    command("top", "Show what takes the memory, and who holds which locks", run_top,
            "On a terminal it is redrawn every second, until Ctrl-C.")
        ->add_flag("--once", call_.once, "Print it once, also on a terminal");
  }

  void add_changing_commands() {
    CLI::App* const create = command("create", "Create a tensor", run_create,
                                     "Example: tensorctl create counts --shape 2,3 --dtype int64");
    required(create, "NAME", call_.name, "1 to 255 bytes, without ':' or control characters");
    create->add_option("--shape", call_.shape, "The sizes, such as 2,3, or [] for a single value")
        ->required()
        ->type_name("SIZES");
    create->add_option("--dtype", call_.dtype, "A PyTorch dtype. Default: float32")
        ->type_name("DTYPE");
    add_device_options(create);
    add_atomic_options(create);
    create->add_option("--fill", call_.fill, "The initial value. Default: 0")->type_name("NUMBER");
    create->add_flag("--exist-ok", call_.exist_ok,
                     "Succeed if it exists with this shape and dtype");

    CLI::App* const op = command(
        "op", "Apply an in-place op, under the tensor's lock", run_op,
        "Ops, with their parameters and defaults:\n" + describe_ops() +
            "\nExamples:\n  tensorctl op w add_ 1.5\n  tensorctl op w add_ @gradient alpha=-0.01\n"
            "  tensorctl op w clamp_ max=1\n  tensorctl op w index_copy_ 0 2,5 @rows\n"
            "  tensorctl op w fill_ value=-inf --slice 0");
    required(op, "NAME", call_.name, kTensorHelp);
    required(op, "OP", call_.op, "One of those below");
    op->add_option("ARGUMENT", call_.words,
                   "A number or @TENSOR, by position or as PARAMETER=VALUE")
        ->type_name("");
    op->add_option("--slice", call_.slice, kSliceHelp)->type_name("INDEX");

    CLI::App* const load = command(
        "load", "Load a file or a model's folder", run_load,
        "safetensors, .npz, HDF5 and PyTorch's checkpoints become a bundle, and .npy a tensor.\n"
        "An existing one is replaced atomically, and its readers keep the old version.\n"
        "--keep, --persist and --evictable are for bundles. They stay with the name until they\n"
        "are given again, and such a bundle can only be read.");
    required(load, "NAME", call_.name, "The name to give it");
    required(load, "FILE", call_.file, "The file to read");
    load->add_option("--dtype", call_.dtype, "Convert the floating-point tensors to this")
        ->type_name("DTYPE");
    load->add_option("--skip", call_.skip, "Leave out this key, and all under it; may be repeated")
        ->type_name("KEY")
        ->allow_extra_args(false);
    add_device_options(load);
    add_atomic_options(load);
    add_retention_options(load);

    CLI::App* const rollback =
        command("rollback", "Make a kept version of a bundle the present one", run_rollback,
                "Nothing is copied. It gets a new and higher version, so a second rollback\n"
                "undoes the first.");
    required(rollback, "NAME", call_.name, "A bundle that keeps earlier versions");
    optional(rollback, "VERSION", call_.version, "Default: the one before the present one")
        ->type_name("");

    CLI::App* const flush =
        command("flush", "Wait until a bundle's present version is on disk", run_flush);
    required(flush, "NAME", call_.name, "A bundle that persists");
    optional(flush, "--timeout", call_.timeout, "Fail after this long; 0 only asks. Default: never")
        ->type_name("SECONDS");

    CLI::App* const pull =
        command("pull", "Copy a tensor or a bundle from another daemon", run_pull,
                "The copy is verified, then replaces the name atomically. A pull that fails "
                "changes nothing.");
    required(pull, "NAME", call_.name, "Its name, there and here");
    pull->add_option("--from", call_.from, "What the other daemon has as --listen")
        ->required()
        ->type_name("HOST:PORT");
    pull->add_flag("--follow", call_.follow, "Go on pulling each change, until stopped");
    pull->add_option("--token-file", call_.token_file,
                     "The other daemon's token. Default: $TENSORD_TOKEN")
        ->type_name("FILE");
    pull->add_option("--tls-ca", call_.tls_ca,
                     "Use TLS, and trust this authority. Default: beyond loopback, the system's")
        ->type_name("FILE");
    add_device_options(pull);

    CLI::App* const rm =
        command("rm", "Delete names and their files. Memory goes with its last holder", run_rm);
    rm->add_option_function<std::string>(
          "--prefix", [this](const std::string& prefix) { call_.prefixes.push_back(prefix); },
          "Every name that starts with this, if there is any. It may be repeated")
        ->trigger_on_parse()
        ->type_name("PREFIX");
    // As a fixed count that it never reaches, or the parser would read a name such as "[a]" as a
    // list and one such as "ls" as a command.
    rm->formatter(std::make_shared<ListFormatter>())
        ->add_option("NAME", call_.words, "Any number of names")
        ->type_name("")
        ->expected(1 << 20)
        ->take_all()
        ->allow_extra_args(false)
        ->option_text("...");

    command("shutdown", "Stop the daemon", run_shutdown)
        ->add_flag("--purge", call_.purge,
                   "Also free all memory, so that the next start serves only what is on disk");
  }

  CLI::App app_{"Inspects and changes the tensors that tensord keeps in shared memory.",
                "tensorctl"};
  Invocation call_;
  std::map<const CLI::App*, Action> actions_;
};

}  // namespace
}  // namespace tensord::cli

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  try {
    return tensord::cli::CommandLine().run(argc, argv);
  } catch (const tensord::cli::UsageError& error) {
    tensord::cli::print_error(error.what());
    return 2;
  } catch (const std::exception& error) {
    tensord::cli::print_error(error.what());
    return 1;
  }
}
