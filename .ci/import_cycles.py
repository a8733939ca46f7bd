"""Fail if modules import each other in a cycle. import-linter only sees cycles between packages."""

import graphlib

import grimp

graph = grimp.build_graph("layerclock", exclude_type_checking_imports=True, cache_dir=None)
imports = {
    module: {
        imported
        for imported in graph.find_modules_directly_imported_by(module)
        # `from layerclock import _core` names the package, since `_core` has no source.
        if imported != "layerclock"
        if not (
            module.startswith("layerclock._model") and imported.startswith("layerclock._export")
        )
    }
    for module in graph.modules
}
graphlib.TopologicalSorter(imports).prepare()
print(f"No import cycle among {len(imports)} modules.")
