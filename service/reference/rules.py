"""Writes docs/rules.md from the tables that the code reads."""

from engines.ops.rules import RULES
from service.errors import CODES

_PAGE = """\
# Rule and error codes

<!-- Written by `make docs` from engines/ops/rules.py and service/errors.py. -->

Every [problem](api.md#errors) lists violations, and each violation has one of these codes.

## Rules

A request that breaks a rule gets 422, or 413 for `out.too_large`; `validate` reports the same
violations with 200. When several rules fail, the one that stands first in this table decides.

- A **request** rule holds for every request.
- A **kernel** rule decides whether one kernel is a candidate. It refuses a request only when the
  request leaves no other kernel, as when it forces one.
- A rule marked **both** holds for every request, and is stricter for some kernels.

ACL's kernels are `native`, `reshaped` and `reshaped_only_rhs`, after the Arm Compute Library.

| Code | Scope | What must hold |
|---|---|---|
{rules}

## Other errors

These have the same status on every route, `validate` included. A 429 carries `Retry-After`, and
so does a 503 that may pass.

| Code | Status | Meaning |
|---|---|---|
{codes}
"""


def page() -> str:
    rules = (f"| `{code}` | {rule.scope} | {rule.requirement} |" for code, rule in RULES.items())
    codes = (f"| `{code}` | {each.status} | {each.meaning} |" for code, each in CODES.items())
    return _PAGE.format(rules="\n".join(rules), codes="\n".join(codes))


if __name__ == "__main__":
    print(page(), end="")
