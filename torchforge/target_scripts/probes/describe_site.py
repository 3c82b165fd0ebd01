"""Prints as JSON how this interpreter finds its standard library and its packages."""

import json
import os
import site
import sys
import sysconfig

description = {
    "home": getattr(sys, "_home", None) or os.path.dirname(os.path.realpath(sys.executable)),
    "base_prefix": sys.base_prefix,
    "base_executable": getattr(sys, "_base_executable", sys.executable),
    "standard_library": os.path.dirname(os.__file__),
    # The search path starts with this archive, which usually does not exist.
    "standard_library_archive": sys.path[0],
    "version": sys.version_info[:2],
    "site_directory": sysconfig.get_path("purelib", "posix_prefix", {"base": "."}),
    "prefix": sys.prefix,
    "exec_prefix": sys.exec_prefix,
    "site_prefixes": site.PREFIXES,
    # `-I` has disabled the user's packages here. They are available whenever the installation's own are.
    "has_user_site": sys.base_prefix in site.PREFIXES,
}
sys.stdout.write(f"\n{json.dumps(description)}\n")
