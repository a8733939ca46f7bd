"""Put back what running Keras layers changes, besides what PyTorch knows of."""

from __future__ import annotations

from typing import Any

from layerclock._frameworks.keras import restore_state


class VariableBackup(restore_state.VariableBackup):
    def variables_of(self, holder: Any) -> list[Any]:
        """No optimizer runs, so only statistics and seeds can change."""
        return [each for each in super().variables_of(holder) if not each.trainable]

    def copy_of(self, variable: Any) -> Any:
        return variable.value.detach().clone()
