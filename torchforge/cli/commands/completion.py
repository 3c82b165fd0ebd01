"""Print a completion script. bash, zsh: eval "$(forge completion bash)". In fish: forge completion fish | source."""

import argparse

from torchforge.cli import COMMANDS, create_command_parser, get_command_summaries
from torchforge.cli.context import Context
from torchforge.settings.preset_names import load_preset_definitions

SUMMARY = "print a shell's completion script"
_BASH_TEMPLATE = """\
_forge() {{
  local current=${{COMP_WORDS[COMP_CWORD]}} previous=${{COMP_WORDS[COMP_CWORD-1]}} command='' words='' i
  for ((i = 1; i < COMP_CWORD; i++)); do
    case ${{COMP_WORDS[i]}} in -C) i=$((i + 1)) ;; -*) ;; *) command=${{COMP_WORDS[i]}}; break ;; esac
  done
  case $previous:$command:$current in
    -C:*) ;;
    --preset:*) words='{presets}' ;;
    completion:*) words='{shells}' ;;
    *::-*) words='-C -v -q --version --help' ;;
    *::*) words='{commands}' ;;
{cases}
  esac
  COMPREPLY=($(compgen -W "$words" -- "$current"))
}}
complete -o default -F _forge forge"""
_SHELLS = ("bash", "zsh", "fish")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=_SHELLS, help="the shell that will read the script")


def run(arguments: argparse.Namespace, context: Context) -> int:
    options = {
        name: [flag for action in create_command_parser(name)._actions for flag in action.option_strings]
        for name in COMMANDS
    }
    suffixes = ["", *(f"-{suffix}" for suffix in load_preset_definitions("suffixes"))]
    presets = " ".join(base + suffix for base in load_preset_definitions("bases") for suffix in suffixes)
    if arguments.shell == "fish":
        print("\n".join(_format_fish_script(options, presets)))
        return 0
    if arguments.shell == "zsh":
        print("(( $+functions[compdef] )) || { autoload -U +X compinit && compinit }")
        print("autoload -U +X bashcompinit && bashcompinit")
    cases = "\n".join(f"    *:{name}:-*) words='{' '.join(flags)}' ;;" for name, flags in options.items())
    print(_BASH_TEMPLATE.format(presets=presets, shells=" ".join(_SHELLS), commands=" ".join(COMMANDS), cases=cases))
    return 0


def _format_fish_script(options: dict[str, list[str]], presets: str) -> list[str]:
    lines = [
        f'complete -c forge -n __fish_use_subcommand -f -a {name} -d "{text}"'
        for name, text in get_command_summaries().items()
    ]
    for name, flags in options.items():
        for flag in flags:
            specification = f"-l {flag[2:]}" if flag.startswith("--") else f"-s {flag[1:]}"
            if flag == "--preset":
                specification += f" -x -a '{presets}'"
            lines.append(f"complete -c forge -n '__fish_seen_subcommand_from {name}' {specification}")
    return lines
