"""The layers are checked by import-linter. This checks the modules within them."""

from graphlib import TopologicalSorter

import grimp


def test_no_module_is_in_an_import_cycle():
    """Imports inside functions count too."""
    graph = grimp.build_graph("llmrun", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 100  # a cycle raises
