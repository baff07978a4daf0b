"""Numba's compiler, without the work that kernels do not need.

By default, Numba optimizes every helper and generates its machine code, and then optimizes it again
in each caller. Here a helper stays LLVM IR, and each kernel is optimized once, helpers included.
"""

from typing import Any

from llvmlite import binding
from numba import _dynfunc
from numba.core import codegen, compiler, typed_passes
from numba.core.runtime import rtsys


class _KernelLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    def add_linking_library(self, library: Any) -> None:
        if library is not rtsys.library:  # The reference counting functions.
            super().add_linking_library(library)

    def _optimize_functions(self, module: Any) -> None:
        """Shrink newly lowered IR, in which every variable is in memory, before it is linked."""
        module.data_layout = self._codegen._data_layout
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, self._codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        builder = self._codegen._pass_builder()
        builder.getModulePassManager().run(self._final_module, builder)


class _HelperLibrary(_KernelLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class KernelCompiler(compiler.Compiler):  # type: ignore[misc]
    library_class = _KernelLibrary

    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.library = self.library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        [pipeline] = super().define_pipelines()
        # These rewrites fuse array expressions, which allocate.
        passes = [item for item in pipeline.passes if item[0] is not typed_passes.NopythonRewrites]
        pipeline.passes = passes
        pipeline.finalize()
        return [pipeline]


class HelperCompiler(KernelCompiler):
    library_class = _HelperLibrary

    def compile_extra(self, function: Any) -> Any:
        self.state.flags.no_compile = True
        result = super().compile_extra(function)
        # Callers find a helper's IR by its entry point, so it gets one with a null address.
        # The last argument is optional, but Numba reads an uninitialized pointer without it.
        module, libraries = result.fndesc.lookup_module(), [result.library]
        entry_point = _dynfunc.make_function(
            module, function.__name__, "", 0, result.environment, libraries
        )
        self.state.targetctx.insert_user_function(entry_point, result.fndesc, libraries)
        return result._replace(entry_point=entry_point)
