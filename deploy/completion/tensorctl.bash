# Completion for tensorctl and tensord. Commands and flags come from --help, and names from the daemon.
# shellcheck shell=bash

# Sets `words` to those before the cursor, without their quoting, and `quote` to one that is open.
# COMP_WORDS will not do, since it is also split at each = and @ in a name.
_tensord_split() {
  local line=${COMP_LINE:0:COMP_POINT} i char word="" has_word=""
  words=() quote=""
  for ((i = 0; i < ${#line}; i++)); do
    char=${line:i:1}
    if [[ $char == \\ && $quote != \' ]]; then
      word+=${line:(++i):1}
    elif [[ $char == [\"\'] && $char == "${quote:-$char}" ]]; then
      if [[ -n $quote ]]; then quote=""; else quote=$char; fi
    elif [[ $char == [[:blank:]] && -z $quote ]]; then
      [[ -z $has_word ]] || words+=("$word")
      word="" has_word=""
      continue
    else
      word+=$char
    fi
    has_word=1
  done
  words+=("$word")
}

# Offers the lines of the input that start with the current word, less the `kept` characters that the
# shell leaves in place. They are never evaluated, since anyone who can create a tensor chooses its name.
_tensord_offer() {
  local line
  while IFS= read -r line; do
    [[ $line == "${words[-1]}"* ]] || continue
    line=${line:kept}
    case $quote in
      "") [[ -z $line ]] || printf -v line %q "$line" ;;
      \') line=${line//\'/\'\\\'\'} ;;
      *) [[ $line != *[\"\\\$\`\!]* ]] || continue ;;
    esac
    COMPREPLY+=("$line")
  done
}

_tensord_flags() { "$@" --help 2>/dev/null | sed -nE 's/^  (-.,)?(--[a-z-]+).*/\2/p'; }

_tensord_complete() {
  local program=$1 command="" i socket=() positionals=0 words quote replaced
  COMPREPLY=()
  _tensord_split
  replaced=$2
  # shellcheck disable=SC2162  # It is meant to take the backslashes out.
  [[ -n $quote ]] || IFS= read replaced <<<"$2"
  local kept=$((${#words[-1]} - ${#replaced}))
  ((kept >= 0)) || return 0
  for ((i = 1; i < ${#words[@]} - 1; i++)); do
    case ${words[i]} in
      --socket) socket=(--socket "${words[++i]/#\~\//$HOME/}") ;;
      --socket=*) socket=("${words[i]}") ;;
      -*) ;;
      *) if [[ -z $command ]]; then command=${words[i]}; else ((++positionals)); fi ;;
    esac
  done
  [[ $program == *tensorctl ]] || command=""

  if [[ ${words[-1]} == -* ]]; then
    _tensord_offer < <(_tensord_flags "$program" ${command:+"$command"})
  elif [[ $program != *tensorctl || ${words[-2]} == --@(socket|token-file|tls-ca) ]]; then
    return # The shell offers files.
  elif [[ -z $command ]]; then
    _tensord_offer < <("$program" --help | sed -nE '/^Subcommands:/,/^$/s/^  ([a-z]+) .*/\1/p')
  elif [[ $command == op && $positionals == 1 ]]; then
    _tensord_offer < <("$program" op --help | grep -oE '\b([a-z_]+_|clear_torn)\b' | sort -u)
  elif [[ $command == rollback && $positionals == 1 ]]; then
    "$program" "${socket[@]}" status >/dev/null 2>&1 || return 0
    _tensord_offer < <("$program" "${socket[@]}" versions -- "${words[-2]}" 2>/dev/null)
  elif [[ $command == rm || ($command == @(ls|info|cat|op|load|save|watch|pull|versions|rollback|flush) && $positionals == 0) ]]; then
    # Unlike ls, status never starts a daemon.
    "$program" "${socket[@]}" status >/dev/null 2>&1 || return 0
    _tensord_offer < <("$program" "${socket[@]}" ls -q -- "${words[-1]}")
  fi
}

complete -o default -F _tensord_complete tensorctl tensord
