"""Each framework tells the runtime what the program enters and leaves. `dispatch` lists them."""
