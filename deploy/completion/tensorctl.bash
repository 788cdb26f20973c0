# Completion for tensorctl and tensord. Commands and flags come from --help, and names from the daemon.
# shellcheck shell=bash

# Offers the lines of the input that start with the current word. They are never evaluated, since
# anyone who can create a tensor chooses its name.
_tensord_offer() {
  local line
  while IFS= read -r line; do
    if [[ $line == "${COMP_WORDS[COMP_CWORD]}"* ]]; then COMPREPLY+=("$(printf %q "$line")"); fi
  done
}

_tensord_flags() { "$@" --help 2>/dev/null | sed -nE 's/^  (-.,)?(--[a-z-]+).*/\2/p'; }

_tensord_complete() {
  local program=$1 command="" word i socket=() positionals=0
  COMPREPLY=()
  for ((i = 1; i < COMP_CWORD; i++)); do
    word=${COMP_WORDS[i]}
    case $word in
      --socket) socket=(--socket "${COMP_WORDS[++i]}") ;;
      -*) ;;
      *) if [[ -z $command ]]; then command=$word; else ((++positionals)); fi ;;
    esac
  done
  [[ $program == *tensorctl ]] || command=""

  if [[ ${COMP_WORDS[COMP_CWORD]} == -* ]]; then
    _tensord_offer < <(_tensord_flags "$program" ${command:+"$command"})
  elif [[ $program != *tensorctl || ${COMP_WORDS[COMP_CWORD - 1]} == --@(socket|token-file|tls-ca) ]]; then
    return # The shell offers files.
  elif [[ -z $command ]]; then
    _tensord_offer < <("$program" --help | sed -nE '/^Subcommands:/,/^$/s/^  ([a-z]+) .*/\1/p')
  elif [[ $command == op && $positionals == 1 ]]; then
    _tensord_offer < <("$program" op --help | grep -oE '\b([a-z_]+_|clear_torn)\b' | sort -u)
  elif [[ $command == rollback && $positionals == 1 ]]; then
    "$program" "${socket[@]}" status >/dev/null 2>&1 || return 0
    _tensord_offer < <("$program" "${socket[@]}" versions -- "${COMP_WORDS[COMP_CWORD - 1]}" 2>/dev/null)
  elif [[ $command == rm || ($command == @(ls|info|cat|op|load|save|watch|pull|versions|rollback|flush) && $positionals == 0) ]]; then
    # Unlike ls, status never starts a daemon.
    "$program" "${socket[@]}" status >/dev/null 2>&1 || return 0
    _tensord_offer < <("$program" "${socket[@]}" ls | sed -nE '2,$s/  +(tensor|bundle|channel|table)  .*//p')
  fi
}

complete -o default -F _tensord_complete tensorctl tensord
