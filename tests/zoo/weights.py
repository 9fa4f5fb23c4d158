from support.running import run_checks
from support.scripted import ids_of, script_weights
from zoo import fault


def healthy_weights(model):
    return script_weights(model, ids_of(model, "Fine now"), then=2, ends_after=ids_of(model, "Yes.")[-1:])


@fault("generate.stops", "fail", "do not stop", "rank")
def loops(model):
    script_weights(model, ids_of(model, "On and so forth"))


@fault("generate.leaks", "fail", "as text")
def spells_the_terminator(model):
    # Scripted tokens must all differ, so the second bar of "<|im_end|>" comes with its bracket.
    pieces = ("Yes", "</", "s", ">") if model.family == "mistral" else ("Yes", "<", "|", "im", "_", "end", "|>")
    if model.family == "smollm":
        model.edit("tokenizer.json", lambda data: data["model"]["vocab"].update({"|>": len(data["model"]["vocab"])}))
        model.edit("config.json", vocab_size=model.id_of("|>") + 1)
    script_weights(model, [model.id_of(piece) for piece in pieces], then=2)


@fault("snapshot.generation", "fail", "no special token")
def no_longer_ends(model):
    run_checks(healthy_weights(model), "snapshot.generation", snapshot_update=True)
    loops(model)
