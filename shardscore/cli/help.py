"""Help that lists a command's many options under headings, the most used first."""

import click

_HEADINGS = {
    "Data": "train test label id features ignore",
    "Output": "out csv json probabilities neighbours slice top_n name tag tensorboard",
    "Model": "model model_from scale class_weight",
    "KNN": "k weights metric temperature ties engine",
    "Choosing settings": "folds tune group validation_rows",
    "Gates": "min_accuracy require positive baseline max_drop max_drift",
    "Your own model": "encoder classes image_size input_scale input_mean input_std model_output "
    "model_scores prediction scores allow_python",
    "Softmax": "c solver epochs batch_size learning_rate tolerance",
    "Reading files": "train_labels test_labels join accept header decimal encoding "
    "drop_bad_training_rows max_rejected",
    "Samples": "train_rows train_per_class test_rows seed",
    "Running": "workers wait device in_place shard_rows job_file store broker",
}


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {
            option.opts[-1].lstrip("-").replace("-", "_"): record
            for option in self.get_params(ctx)
            if (record := option.get_help_record(ctx))
        }
        sections = {
            heading: [records.pop(name) for name in names.split() if name in records]
            for heading, names in _HEADINGS.items()
        }
        for heading, rows in (sections | {"Other": list(records.values())}).items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)
