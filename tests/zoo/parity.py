from zoo import fault


@fault("parity.mistral-common", "fail", "mistral-common", families=("stock-mistral", "tekken"))
def extra_space_in_the_template(model):
    template = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
    model.write("chat_template.jinja", template)
