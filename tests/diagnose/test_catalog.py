import ast
import string

from support import REPOSITORY

from torchforge.diagnose.catalog import load_finding_templates


def get_field_names(template):
    parsed_parts = string.Formatter().parse(template.cause + template.fix)
    return {name for _, name, _, _ in parsed_parts if name is not None}


def find_create_finding_calls():
    """Yield the location and the AST node of each call to `create_finding` with a literal template name."""
    for path in (REPOSITORY / "torchforge").rglob("*.py"):
        source = path.read_text()
        if "diagnose" not in source or "create_finding(" not in source:
            continue
        for node in ast.walk(ast.parse(source)):
            is_call = isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == "create_finding"
            if is_call and isinstance(node.args[0], ast.Constant):
                yield f"{path}:{node.lineno}", node


def test_template_fields_are_identifiers():
    for name, template in load_finding_templates().items():
        assert all(field.isidentifier() for field in get_field_names(template)), name


def test_callers_name_existing_template_and_pass_all_its_fields():
    templates = load_finding_templates()
    calls = dict(find_create_finding_calls())
    assert calls
    for location, call in calls.items():
        assert call.args[0].value in templates, location
        keywords = {keyword.arg for keyword in call.keywords}
        has_unpacked_keywords = None in keywords
        assert has_unpacked_keywords or get_field_names(templates[call.args[0].value]) <= keywords, location
